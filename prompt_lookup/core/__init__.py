"""The modules that decoder.py and model.py import. Nothing here imports either of those."""
