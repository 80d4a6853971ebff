"""The models of mlx-lm. This is the only folder that may touch the insides of that library."""
