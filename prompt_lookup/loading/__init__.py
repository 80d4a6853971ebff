"""From a name or a folder to a model: finding its files, and reading its config and weights."""
