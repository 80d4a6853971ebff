"""Support for mlx-lm's models. Only this folder may use that library's internals."""
