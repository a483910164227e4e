"""Finds a format's markers in streamed text.

Read the modules in this order:

    scanner          holds the unread text, and resumes a reader when its marker has arrived
    patterns         compiles sets of markers to regular expressions
    compiled_format  the set of markers for each place in a turn
    call_forms       the sets of markers inside a call, for each form in which a call may be written
"""
