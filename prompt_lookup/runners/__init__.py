"""A loaded model, on any back end. runner.py is the interface, and load.py chooses the back end."""
