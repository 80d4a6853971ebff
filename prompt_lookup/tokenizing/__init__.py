"""Text to token ids and back, and a conversation in the layout that its model was trained on."""
