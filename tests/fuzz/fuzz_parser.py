"""Coverage-guided fuzzing of the parser across all formats: no exception, no hang, no dependence on how the text is split.

Run by `make fuzz`. An input that fails belongs in tests/parsing/ as a test.
"""

import sys

import atheris

with atheris.instrument_imports(include=["toolcall_proxy.parsing", "toolcall_proxy.schema.alternatives"]):
    from tests.support.parsing import FORMATS, TOOLS, assert_well_formed, events_of, fragments, records_of
    from toolcall_proxy.core.completion import Start


def one_input(data: bytes) -> None:
    """Three bytes of settings. After them a byte from 128 up picks one of the format's fragments."""
    if len(data) < 3:
        return
    format, known = FORMATS[data[0] % len(FORMATS)], fragments(FORMATS[data[0] % len(FORMATS)])
    options = {
        "start": [*Start][data[1] % len(Start)],
        "finish": "length" if data[1] & 128 else "stop",
        "tools": TOOLS if data[1] % 31 else {},
    }
    pieces = [chr(byte) if byte < 128 else known[(byte - 128) % len(known)] for byte in data[3:]]
    text, size = "".join(pieces), 1 + data[2] % 9
    try:
        in_one_piece = events_of(format, [text], **options)
        assert_well_formed(in_one_piece)
        records_of(format, text, **options)
        assert events_of(format, [text[at : at + size] for at in range(0, len(text), size)], **options) == in_one_piece
    except Exception:
        print(f"format={format.name} size={size} {options['start']} {options['finish']} text={text!r}", file=sys.stderr)
        raise


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
