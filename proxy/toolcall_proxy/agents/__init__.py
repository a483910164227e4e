"""What particular coding agents need: their configuration, and answers that keep them working."""
