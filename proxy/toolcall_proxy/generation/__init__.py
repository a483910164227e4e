"""A turn: one text, which may take several generations, and what the client gets of it.

turn            the loop: open a stream, feed the text, decide what comes next
text            one version of the text, with its parser
actions         what a rule returns: Continue, Retry or Stop
rules/          the rules for broken streams, long reasoning, runaways, empty turns and unreadable calls
planning        the request to the backend for each generation
delivery        what is sent now and what is held; `guarantees` says what must never be sent
job             all the I/O of a request
"""
