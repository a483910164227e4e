"""Values that may hide a slip. Each is written once more, and gives way only to the same text without the slip."""

import functools
import re
from collections.abc import Iterator
from difflib import get_close_matches

from proxy.formats.schema import fill
from proxy.generation.intervention import MISSED, Intervention, Until
from proxy.generation.mending.parts import all_values, has_escapes, lost_first_opener, past_space, until_value_ends
from proxy.generation.state import TurnState
from proxy.generation.text import TurnText
from proxy.parsing.spans import CallSpan, ValueSpan

_TAG = re.compile(r"(<[^<>\n]{1,300}>?)")
_BREAK = "\0"  # stands for any marker
_NEAR_MISS = 0.8  # how like a marker a tag must be, to count as that marker misspelt
_SPARE_TOKENS = 200  # beside one for each character of the old text


def rewrite_doubtful(state: TurnState, index: int) -> Intervention | None:
    old = state.text
    call = old.spans.ended[index]
    escaped = has_escapes(call.format)
    # A lost marker may have changed the structure inside an argument, and a backslash changes only its own string.
    paths = dict.fromkeys(path if escaped else path[:1] for path in call.doubtful)
    if lost_first_opener(call, old.raw[call.start : call.end]):
        escaped, paths = False, {(): None}
    path = next((path for path in paths if not state.tries("doubtful_value", (index, path))), None)
    if path is None or not call.arguments or not (value := call.arguments.find(path)):
        return None
    if escaped:
        keep, resume = past_space(old.raw, value.value or value.start) + 1, value.end  # the opening quote stays
        until = until_value_ends(index, path, keep, confirmed=False)
    else:
        sound = (one for one in call.arguments.members if one.start > value.start and one.path not in paths)
        following = next(sound, None) if path else None
        keep, resume = past_space(old.raw, value.start), following.start if following else call.end
        until = _until_argument_begins(index, following, keep)
    assert resume is not None

    def accepts(new: TurnText) -> bool:
        if len(new.calls) != len(old.calls) or not new.calls[index].complete:
            return False
        mended, end = new.spans.ended[index], new.length - (old.length - resume)
        values = (mended.arguments and mended.arguments.find(one) for one in mended.doubtful)
        if any(one and (one.start < end and (one.end or end) > keep) for one in values):
            return False
        before, after = old.raw[keep:resume], new.raw[keep:end]
        if escaped:
            return before.replace("\\", "") == after.replace("\\", "")
        # A marker of several tags may have been lost whole, or have lost one of them.
        markers = {*_markers(call), *_markers(mended)}
        tags = {tag for marker in markers for tag in _TAG.findall(marker)}
        whole = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
        return _differ_only_in_markers(before, after, tags) or _differ_only_in_markers(
            whole.sub(_BREAK, before), whole.sub(_BREAK, after), tags
        )

    return Intervention(
        cause="doubtful_value",
        fault=(index, path),
        keep=keep,
        until=until,
        resume=resume,
        accepts=accepts,
        max_tokens=len(old.raw[keep:resume].encode()) + _SPARE_TOKENS,
        overrides_sent=True,
    )


def _until_argument_begins(index: int, following: ValueSpan | None, start: int) -> Until:
    """With no argument to follow, the call's end."""

    def until(text: TurnText) -> int | None:
        call = text.spans.call(index)
        found = following and call and call.arguments and call.arguments.find(following.path)
        if found and found.start >= start:
            return found.start
        if len(text.calls) <= index:
            return None
        return call.end if call and call.end and not following else MISSED

    return until


def _differ_only_in_markers(old: str, new: str, tags: set[str]) -> bool:
    """The new text may put a marker where the old had none. It may not join two texts by dropping one between them."""

    @functools.cache
    def is_marker(tag: str) -> bool:
        return tag in tags or bool(get_close_matches(tag, tags, 1, _NEAR_MISS))

    def between_markers(text: str) -> Iterator[str]:
        marked = _TAG.sub(lambda tag: _BREAK if is_marker(tag[0]) else tag[0], text)
        return filter(None, map(str.strip, marked.split(_BREAK)))

    parts = between_markers(new)
    for piece in between_markers(old):
        at = 0
        while at < len(piece):
            part = next(parts, None)
            if part is None or not piece.startswith(part, at):
                return False
            at = past_space(piece, at + len(part))
    return next(parts, None) is None


def _markers(call: CallSpan) -> Iterator[str]:
    """The format's markers that hold tags, as they are written for this call's keys."""
    keys = {
        "item",
        *(step for value in all_values(call.arguments) for step in value.path[-1:] if isinstance(step, str)),
    }
    for marker in call.format.markers():
        for key in keys if "{key}" in marker else [""]:
            if _TAG.search(marker):
                yield fill(marker, name=call.name, key=key, is_string="true", type="string").strip()
