"""Everything that the proxy knows about JSON Schema. This package imports only `core`.

`alternatives` reads a schema, `rewriting` transforms it, and `validation` checks a value against it.
"""
