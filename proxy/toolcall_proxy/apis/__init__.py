"""One package for each client API: a reader from its request to a Chat, and a writer from events to its answer."""
