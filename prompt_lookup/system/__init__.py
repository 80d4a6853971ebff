"""Hardware information, file operations, signals and the cache folder."""
