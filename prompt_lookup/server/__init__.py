"""OpenAI's and Anthropic's protocols. All share one request and one stream of events."""
