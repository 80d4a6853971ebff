"""The path from a query to its reply, for every front end. Start with query.py and engine.py."""
