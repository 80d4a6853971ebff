"""The built-in drafters. They work on token ids, and never print."""
