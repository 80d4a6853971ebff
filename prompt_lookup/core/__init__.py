"""What decoder.py and model.py build on. Nothing in this folder imports either of them."""
