"""Support for particular coding agents: their configuration, and the responses that keep them running."""
