"""Compares an engine's own chat route with the proxy, on a real model.

`routes` reaches the model both ways, `conversations` asks the questions and judges the answers, and `scoring` turns
the answers into the rows of a table. `toolcall-proxy compare` and `make eval` use this package.
"""
