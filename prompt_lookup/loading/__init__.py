"""Find a model's files from its name or folder, and read its config and weights."""
