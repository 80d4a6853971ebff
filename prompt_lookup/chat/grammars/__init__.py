"""Constrain a reply to a JSON schema or a grammar."""
