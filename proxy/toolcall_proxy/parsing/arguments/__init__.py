"""Reads a call's arguments in any notation, and emits them as JSON while they stream.

Read the modules in this order:

    json        bodies in brackets: JSON, Python calls and bare-key notation
    literals    the strings, numbers, arrays and objects inside those bodies
    xml         bodies of tags
    coercion    the types of values that are written as plain text, from the tool's schema
    raw_values  where a value ends that the format does not escape
    gaps        the markup between two such values
"""
