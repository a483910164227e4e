"""Compares an engine's own chat route with the proxy, on a real model.

`routes` reaches the model both ways, `conversations` holds what is asked and judges the answers, `playing` asks it,
and `scoring` turns the answers into the rows of a table. `toolcall-proxy compare` and `make eval` use this package.
"""
