"""A tool's name or a key that is all but right. The model writes it again, and what follows it stays."""

import re
from collections.abc import Callable, Collection, Hashable

from proxy.constraints.parts import choice_constraint
from proxy.core.events import Cause
from proxy.generation.intervention import Intervention
from proxy.generation.mending.parts import still_whole
from proxy.generation.state import MAX_TRIES, TurnState
from proxy.generation.text import TurnText
from proxy.parsing.spans import ValueSpan

_WORD = re.compile(r"[\w$@.-]*")
_MAX_TOKENS = 100
_VOWELS = set("aeiou")


def rewrite_name(state: TurnState, index: int) -> Intervention | None:
    old = state.text
    name, call = old.calls[index].name, old.spans.ended[index]
    # The name stands before the arguments, or in a JSON object after them.
    start = old.raw.rfind(name, call.start, call.arguments.start if call.arguments else call.end)
    start = start if start >= 0 else old.raw.rfind(name, call.start, call.end)
    names = [tool.name for tool in state.chat.callable_tools]

    def accepts(new: TurnText, chosen: str) -> bool:
        return still_whole(old, new, index, chosen)

    return _respell(state, "unknown_tool", index, (start, start + len(name)), names, accepts) if start >= 0 else None


def rewrite_key(state: TurnState, index: int, member: ValueSpan, unused: Collection[str]) -> Intervention | None:
    old = state.text

    def accepts(new: TurnText, chosen: str) -> bool:
        return still_whole(old, new, index, old.calls[index].name)

    assert member.key
    return _respell(state, "invalid_arguments", (index, member.path), member.key, unused, accepts)


def are_alike(written: str, meant: str) -> bool:
    """The same but for case, separators, a prefix such as `functions.`, or one typo that makes no other word."""
    return any(
        ours == theirs or _is_typo(ours, theirs)
        for ours in _spellings(written)
        for theirs in _spellings(meant)
        # Two prefixes tell two tools apart, as in `github.search` and `gitlab.search`.
        if ours == _plain(written) or theirs == _plain(meant)
    )


def _respell(
    state: TurnState,
    cause: Cause,
    fault: Hashable,
    span: tuple[int, int],
    known: Collection[str],
    accepts: Callable[[TurnText, str], bool],
) -> Intervention | None:
    """The model chooses among all known names, and only one like the old counts. A wish is never made another."""
    (start, end), raw = span, state.text.raw
    alike = [name for name in known if are_alike(raw[start:end], name)]
    if not alike or state.tries(cause, fault) >= MAX_TRIES:
        return None

    def chosen(text: TurnText) -> str:
        """The longest known name that begins here; else the word that does."""
        written = text.raw[start:]
        word = _WORD.match(written)
        return max((word[0] if word else "", *(name for name in known if written.startswith(name))), key=len)

    def until(text: TurnText) -> int | None:
        written = text.raw[start:]
        growing = chosen(text) == written or any(name.startswith(written) for name in known)
        return None if growing and not text.finish else start + len(chosen(text))

    return Intervention(
        cause=cause,
        fault=fault,
        keep=start,
        constraint=choice_constraint(known, state.limits.support),
        until=until,
        resume=end,
        accepts=lambda new: chosen(new) in alike and accepts(new, chosen(new)),
        max_tokens=_MAX_TOKENS,
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _spellings(name: str) -> set[str]:
    return {_plain(name), _plain(re.split(r"[.:/]|__", name)[-1])} - {""}


def _is_typo(ours: str, theirs: str) -> bool:
    """Two letters swapped, one added or lost, or one vowel for another. At the start that makes `set` of `get`."""
    at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))
    shorter, longer = sorted((ours[at:], theirs[at:]), key=len)
    if not at or not longer[:1].isalpha():
        return False
    if len(shorter) < len(longer):
        return shorter == longer[1:]
    return shorter == longer[1::-1] + longer[2:] or (shorter[1:] == longer[1:] and {shorter[0], longer[0]} <= _VOWELS)
