"""Regular expressions as JSON Schema means them: ECMA-262's, in which `\\d`, `\\w` and `\\b` are ASCII."""

import re
from collections.abc import Callable

import jsonschema_rs
import regress

Matcher = Callable[[str], bool]

# Schemas made from Python and Go code use these spellings. Each has one meaning, so it is read and not refused.
_FOREIGN = {r"\A": r"(?<![^])", r"\Z": r"(?![^])", r"\z": r"(?![^])", "(?P<": "(?<"}
_TOKEN = re.compile(r"\\.|\(\?P<", re.DOTALL)
_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)")


class BadPattern(ValueError):
    pass


def exact_matcher(pattern: str) -> Matcher:
    """This engine backtracks, so the caller must limit its time."""
    flags = _LEADING_FLAGS.match(pattern)
    source = _TOKEN.sub(_respelled, pattern[flags.end() if flags else 0 :])
    # Unicode mode refuses what JavaScript otherwise allows, such as a bare `{` or `[\w-.]`. Only it knows `\p{...}`.
    for mode in ("u",) if r"\p{" in source.lower() else ("u", ""):
        try:
            regex = regress.Regex(source, mode + (flags[1] if flags else ""))
        except regress.RegressError:
            continue
        return lambda text: regex.find(text) is not None
    raise BadPattern(f"{pattern!r} is not a regular expression")


def linear_matcher(pattern: str) -> Matcher:
    """Matches in linear time, unless the pattern has what only backtracking can do, such as a look-ahead."""
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions()).is_valid
    except jsonschema_rs.ValidationError:
        return exact_matcher(pattern)


def escaped(text: str) -> str:
    """A pattern for exactly this text, which every engine reads alike."""
    return "".join(f"\\x{ord(one):02x}" if one.isascii() and not one.isalnum() else one for one in text)


def _respelled(match: re.Match[str]) -> str:
    token = match[0]
    return _FOREIGN.get(token) or (token if token[1].isascii() and token[1].isalnum() else escaped(token[1]))
