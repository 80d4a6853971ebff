"""OpenAI's and Anthropic's protocols.

All routes share one request type and one stream of events.
"""
