"""Turns raw model text into events. No model's name appears here: a format file says what the markers are.

Read it from the outside in:

    parser                       the entry point
    turn                         the states of a turn, in two tables
    reasoning, answer            the two kinds of prose, and when a call in them is real
    groups                       sections and wrappers; `mentions` tells a malformed call from prose about one
    recovery                     calls whose opener is garbled, missing, or one of the other `families`'
    headers, calls               one call's header, and the choice of a reader for its body
    tagged, elements, objects    the bodies; `literals` reads what stands in brackets
    arguments, values, shapes    keys and values, typed by the tool's schema
    raw_values, readings, gaps   where a value ends that the format does not escape
    doubt, escapes               further signs that a value is ambiguous

All readers are generators over one `scanner`. They share a `state`, and write events and a `parsed_call` for each call
to one `output`. They wait for sets of `markers`, which `syntax` and `forms` compile from the format. A reader tries the
well-formed spelling first, so a tolerance costs little until it is needed.
"""
