"""The HTTP service: its routes, API keys, worker processes, logs, metrics and traces."""
