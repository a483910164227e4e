"""Turns raw model text into events, in one pass and in linear time.

No model's name appears in this package, because a format file says what the markers are. A marker is a delimiter such
as `<tool_call>`, and comes as an opener or a closer. The parser is a recursive descent whose functions, the readers,
are generators: a reader pauses when it needs more text. Readers try the well-formed spelling first, so error recovery
costs little until it is needed.

Read the modules in this order:

    lexer.scanner         the buffer, and the contract that every reader follows
    parser                the entry point, and the structure of a turn
    context               the state that the readers share
    emitter               the results: events, and one record for each call
    reasoning, content    the two kinds of prose, and whether a call in them is real
    tool_calls            sections and wrappers, and what happens to a malformed call
    single_call           one call's header, and the choice of a reader for its body
    arguments             the bodies
    lexer                 how a format becomes the sets of markers that the readers wait for
    recovery              damaged openers, calls in other formats, and ambiguous values

A repair of a single token, such as a trailing comma or a repeated closer, is made by the reader that meets the token.
"""
