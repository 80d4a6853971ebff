"""Convert text to token ids and back, and format conversations with a model's chat template."""
