"""One package for each client API: a reader turns its request into a Chat, and a writer turns events into output."""
