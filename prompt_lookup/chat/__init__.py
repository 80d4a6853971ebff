"""Text to token ids and back, and a conversation in the template that its model was trained on."""
