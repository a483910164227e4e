"""What is done for each request: from a Chat to its prompt and its Plan."""
