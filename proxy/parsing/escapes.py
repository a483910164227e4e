"""Decides whether a backslash in a quoted string was meant as itself, as in a Windows path or in LaTeX."""

import re
from typing import Literal

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_DRIVE = re.compile(r"[A-Za-z]:\\(?!\\)")
_ONLY_A_PATH = re.compile(r"[A-Za-z]:(?:\\[\\abfnrtv]\w[\w.$-]*(?: [\w.$-]+)?)+")
_COMMAND = re.compile(r"\\[abfv][a-z]{2}")  # Such as \frac or \beta, where no control character is meant.


def judge_escapes(written: str, *, unknown: bool, python: bool) -> Literal["sound", "doubtful", "malformed"]:
    """`written` is the text between the quotes. `unknown` says that it has an escape which its notation lacks.

    Such an escape shows that the model left a backslash single, so each known escape beside it has two readings.
    """
    if not unknown:
        single = written.replace("\\\\", "")
        plausible = _COMMAND.search(single) or ("\\" in single and _ONLY_A_PATH.fullmatch(written))
        return "doubtful" if plausible else "sound"
    letters = set(_ESCAPE.findall(written))
    rare = letters.intersection("abfv" if python else "bf")
    control = rare or letters.intersection("nrt01234567" if python else "nrt")
    if rare or (control and _DRIVE.match(written)):
        return "malformed"
    return "doubtful" if control or letters.intersection("\\" if python else "\\'") else "sound"
