"""A loaded model, on any back end. load.py chooses the back end, and core/runner.py defines the
interface.
"""
