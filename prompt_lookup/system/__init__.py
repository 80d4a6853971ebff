"""What this machine is, and the folder where we keep disposable files."""
