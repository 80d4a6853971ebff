"""Edit files with a model: build the prompt, read the reply, and check that the change is safe."""
