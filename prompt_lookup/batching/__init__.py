"""Several replies at once, sharing their passes. docs/batching.md explains the idea."""
