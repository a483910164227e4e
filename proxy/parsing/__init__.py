"""Raw model text to events. No I/O, and no model's name: a format file says what the markers are.

Read it from the outside in:

    parser                       the entry
    turn                         the states of a turn, in one table
    reasoning, answer            the two kinds of prose, and when a call in them is real
    calls, headers               what frames a call
    tagged, elements, objects    a call's body; `literals` reads what stands in brackets
    arguments, values, shapes    its keys and values, typed by the tool's schema; `doubt` looks for slips in them

All readers are generators over one `scanner`, and write to one `output` and its `spans`.
They wait for sets of `markers`, which `syntax` and `forms` compile from the format. A reader tries the sound spelling
first, so slips cost nothing until one occurs.
"""
