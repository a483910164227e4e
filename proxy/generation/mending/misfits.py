"""Arguments that can be read, but break their schema: a wrong value, a missing key, or a key that is not allowed."""

import json
import operator
from dataclasses import replace
from typing import Any

from proxy.constraints.parts import value_lead
from proxy.constraints.validation import Misfit
from proxy.formats.writing import write_json
from proxy.generation.intervention import Intervention
from proxy.generation.mending.names import are_alike, rewrite_key
from proxy.generation.mending.parts import (
    is_partly_sent,
    own_frame,
    past_space,
    schema_of,
    shape_at,
    space_after_value,
    still_whole,
    until_value_ends,
)
from proxy.generation.reasoning import open_reasoning_closer
from proxy.generation.state import MAX_TRIES, TurnState
from proxy.generation.text import TurnText
from proxy.parsing.shapes import Shapes
from proxy.parsing.spans import CallSpan, Path, ValueSpan

_KEYS_FIRST = {"additionalProperties": 0, "required": 2}  # a misspelt key is also a missing one


def rewrite_misfit(state: TurnState, index: int) -> Intervention | None:
    call = state.text.calls[index]
    if not call.misfits:
        return None
    sent = is_partly_sent(state, index)
    doubtful = {path[:1] for path in state.text.spans.ended[index].doubtful}
    for misfit in sorted(call.misfits, key=lambda misfit: _KEYS_FIRST.get(misfit.keyword, 1)):
        missing = misfit.keyword == "required"
        # A doubtful value may hold the missing argument. Mending round it would make a wrong call valid.
        if not misfit.path or misfit.path[:1] in doubtful or (missing and doubtful) or (sent and not missing):
            continue
        if step := _with_plain_arguments(state, index, misfit):
            return step
    return None


def _with_plain_arguments(state: TurnState, index: int, misfit: Misfit) -> Intervention | None:
    """Arguments that were encoded, wrapped or left out are first spelled as the object that they stand for."""
    text, call = state.text, state.text.spans.ended[index]
    arguments = call.arguments
    if not arguments or arguments.end is None:
        return None
    keys = json.loads(text.calls[index].arguments, parse_int=str).keys()
    if call.format.call[0].has_tags or (arguments.inside and {one.path[0] for one in arguments.members} == keys):
        return _rewrite(state, index, misfit)
    start, spelled = past_space(text.raw, arguments.start), text.calls[index].arguments
    if arguments.start == arguments.end:
        start, spelled = arguments.start, spelled if call.format.call[0].named else f', "arguments": {spelled}'
    plain = text.finished_version(text.raw[:start] + spelled + text.raw[arguments.end :])
    if [(one.name, one.arguments) for one in plain.calls] != [(one.name, one.arguments) for one in text.calls]:
        return None
    plain.calls = text.calls
    if not (step := _rewrite(replace(state, text=plain), index, misfit)):
        return None
    add, close = plain.raw[start : step.keep] + step.add, step.close + plain.raw[step.resume : start + len(spelled)]
    return replace(step, keep=start, add=add, close=close, resume=arguments.end)


def _rewrite(state: TurnState, index: int, misfit: Misfit) -> Intervention | None:
    old, path = state.text, misfit.path
    call = old.spans.ended[index]
    if not call.arguments or not (parent := call.arguments.find(path[:-1])):
        return None
    schema, value = schema_of(state, call.name), call.arguments.find(path)
    shape = shape_at(Shapes({call.name: schema})[call.name], parent.path)
    if misfit.keyword in _KEYS_FIRST:
        used = {one.path[-1] for one in parent.members}
        strays = (one for one in parent.members if one.key and not shape.declares(str(one.path[-1])))
        if stray := value or next((one for one in strays if are_alike(str(one.path[-1]), str(path[-1]))), None):
            return rewrite_key(state, index, stray, [key for key in shape.keys if key not in used])
    if (tries := state.tries("invalid_arguments", (index, path))) >= MAX_TRIES:
        return None
    lead, constraint = value_lead(call.format, schema, path, state.limits.support)
    keep: int | None
    if value and value.value is not None:
        keep, resume = past_space(old.raw, value.start) if _has_own_tag(call, path) else value.value, value.end
    elif misfit.keyword == "required":
        keep = resume = parent.members[-1].end if parent.members else parent.inside or parent.end
        lead = _before_new_member(call, parent, str(path[-1])) + lead
    else:
        return None
    assert keep is not None

    def accepts(new: TurnText) -> bool:
        if not still_whole(old, new, index, call.name):
            return False
        known = {one.path for one in old.calls[index].misfits} - {path}
        touching = (one.path for one in new.calls[index].misfits if all(map(operator.eq, one.path, path)))
        return known.issuperset(touching) and not _is_cut_short(old, new, index, path)

    # A model that has chosen the same wrong value twice is told of it.
    told = tries == MAX_TRIES - 1 and not call.continues_list and not open_reasoning_closer(state, call.opening)
    return Intervention(
        cause="invalid_arguments",
        fault=(index, path),
        keep=keep,
        add=lead,
        constraint=constraint,
        until=until_value_ends(index, path, keep, confirmed=not (constraint.grammar or constraint.schema)),
        resume=resume,
        accepts=accepts,
        note=f"Mind the schema of {call.name}. {misfit.message}" if told else "",
        note_at=call.opening,
    )


def _has_own_tag(call: CallSpan, path: Path) -> bool:
    """Within a tagged value stands JSON, and within an element further elements."""
    return call.format.call[0].has_tags and (len(path) == 1 or call.format.call[0].body == "elements")


def _before_new_member(call: CallSpan, parent: ValueSpan, key: str) -> str:
    """What leads from the last member of an object to a new one's value, or to its tag."""
    body = call.format.call[0].body
    if _has_own_tag(call, (*parent.path, key)):
        header = "" if parent.path else own_frame(call, call.name).before
        return space_after_value(call.format) if parent.members else header[len(header.rstrip()) :]
    if body == "bare_keys":
        return ("," if parent.members else "") + f"{key}:"
    spelled = (f"{key!r}:" if parent.path else f"{key}=") if body == "python" else f"{write_json(key)}:"
    return (", " if parent.members else "") + spelled


def _is_cut_short(old: TurnText, new: TurnText, index: int, path: Path) -> bool:
    """Whether the new value is only the beginning of the old one, as 1 is of 1.5."""
    before, after = (_spelled(text.calls[index].arguments, path) for text in (old, new))
    return before != after and before.startswith(after)


def _spelled(arguments: str, path: Path) -> str:
    """The value at a path as text, without the quotes and brackets that end it."""
    value: Any = json.loads(arguments, parse_int=str, parse_float=str)
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return ""
    return value if isinstance(value, str) else write_json(value).rstrip('"]}')
