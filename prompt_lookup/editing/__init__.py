"""Changing files with a model: what it is asked, what it answered, and whether that is safe."""
