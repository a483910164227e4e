"""One module pair for each API: its request to a Chat, and events to its wire format."""
