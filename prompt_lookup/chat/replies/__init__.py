"""Parse and constrain the parts of a reply: a thought, an answer and tool calls."""
