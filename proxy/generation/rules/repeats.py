"""Finding an exact loop at the end of a text, in linear time."""

_MIN_REPEATS = 4
_PROBE_CHARACTERS = 1000


def repeated_unit(text: str, run: int) -> str:
    """The text that fills at least the last `run` characters, by at least four repeats. Empty if there is none."""
    if len(text) < run:
        return ""
    backwards = text[::-1]  # searching forwards takes linear time, and searching backwards does not
    # The nearest earlier place of the text's end gives the only period worth trying.
    period = backwards.find(backwards[:_PROBE_CHARACTERS], 1)
    length = max(run, _MIN_REPEATS * period)
    repeats = period > 0 and length <= len(text) and backwards[: length - period] == backwards[period:length]
    return text[-period:] if repeats else ""
