"""Constrained decoding for `tool_choice`, strict tools and structured output.

`constraint` chooses what to send to a backend, and builds the grammar of a turn from the rules that `values` compiles
from JSON Schema. `gbnf` holds the building blocks. The output is always validated afterwards as well.
"""
