"""What `auto` keeps on disk between runs."""
