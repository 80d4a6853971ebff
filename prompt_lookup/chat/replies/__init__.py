"""What a reply is made of: a thought, an answer and calls. This reads them, and enforces them."""
