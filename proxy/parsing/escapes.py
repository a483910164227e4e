"""Decides whether a backslash in a quoted string was meant as itself, as in a Windows path or in LaTeX."""

import re
from typing import Literal

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_DRIVE = re.compile(r"[A-Za-z]:\\(?!\\)")
_ONLY_A_PATH = re.compile(r"[A-Za-z]:(?:\\[\\abfnrtv]\w[\w.$-]*(?: [\w.$-]+)?)+")
# A pattern's word boundary, or a command such as \frac. Neither is meant as a control character.
_BOUNDARY_OR_COMMAND = re.compile(r"\\(?:b|[afv][a-z]{2})")
_UNUSUAL_ESCAPE = re.compile(r"""\\[^"'/nrtu]""")


def judge_escapes(written: str, *, unknown: bool, python: bool) -> Literal["clear", "ambiguous", "malformed"]:
    """`written` is the text between the quotes. `unknown` says that it has an escape which its notation lacks.

    Such an escape shows that the model left a backslash single, so each known escape beside it has two readings.
    """
    if not unknown:
        single = written.replace("\\\\", "")
        plausible = _BOUNDARY_OR_COMMAND.search(single) or ("\\" in single and _ONLY_A_PATH.fullmatch(written))
        return "ambiguous" if plausible else "clear"
    letters = set(_ESCAPE.findall(written))
    rare = letters.intersection("abfv" if python else "bf")
    control = rare or letters.intersection("nrt01234567" if python else "nrt")
    if rare or (control and _DRIVE.match(written)):
        return "malformed"
    return "ambiguous" if control or letters.intersection("\\" if python else "\\'") else "clear"


def first_unusual_escape(written: str) -> int:
    """The offset of the first escape that ordinary text does not need, or 0 if there is none."""
    found = _UNUSUAL_ESCAPE.search(written.replace("\\\\", "  "))
    return found.start() if found else 0
