"""Fast replacements for model.py's layers when MLX has no GPU. A Mac never imports this folder."""
