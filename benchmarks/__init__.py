"""The parts of bench.py. Nothing in the product imports them."""
