"""What main.py, decoder.py and model.py import."""
