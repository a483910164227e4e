"""Tells a call that broke before its arguments from prose that only mentions a marker."""

import re

from proxy.parsing.markers import Markers, Pattern
from proxy.parsing.scanner import Reader
from proxy.parsing.state import CallContext

_AHEAD = Markers(text=[Pattern(r"[\s\S]{0,300}+")])
_WORD_OR_PAUSE = re.compile(r"""\w+|(?<!["'\d])[,.;!?]\s""")
_GOES_ON = re.compile(r"\w| +\w")


def name_after_marker(context: CallContext) -> Reader[str | None]:
    """The offered tool that the broken call names, "" if it is a call that names none, or None if it is prose."""
    scan, syntax = context.scan, context.syntax
    position, ran_out = scan.position, scan.ran_out
    scan.rewind(context.out.call.start if syntax.format.section else context.after_last_call)
    ahead = yield from scan.peek(_AHEAD)
    scan.rewind(position)
    scan.ran_out, text = ran_out, ahead[0] if ahead else ""
    if syntax.empty_wrapper.match(text):  # The wrapper is empty, so any name belongs to a later call.
        return None
    for word in _WORD_OR_PAUSE.finditer(text):
        names = (name for name in context.turn.tools if text.startswith(name, word.start()))
        name = max(names, key=len, default="")
        if name and not _GOES_ON.match(text, word.start() + len(name)):
            return name
        if word[0] in ("arguments", "parameters") and context.begins_line:  # The name may come after them.
            return ""
        if word[0] not in syntax.words and not word[0].isdigit():
            return "" if context.begins_line and ran_out and word.end() == len(text) and "{" in text else None
    return "" if context.begins_line and ran_out else None
