"""Fast leaves for model.py where MLX has no GPU. A Mac never imports this folder."""
