"""The HTTP service: routes, keys, limits, the streamed response, shutdown, and what operators see."""
