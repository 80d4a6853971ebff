"""Run many requests through the engine, for `--batch`, `generate` and `generate_many`."""
