"""The one way from a request to its reply, for every front end. Start with engine.py."""
