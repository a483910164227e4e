"""Raw model text to events. No I/O, and no model's name: a format file says what the markers are.

`parser` is the entry. `turn` reads reasoning and answer, `calls` what frames a call, and `tagged`, `elements`,
`objects` and `literals` the bodies. All are generators over one `scanner`, and write to one `output`.
"""
