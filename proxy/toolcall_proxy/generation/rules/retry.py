"""Chooses the fault in a finished turn that the model is to write again.

A retry may fix how a call is spelled, never what it means. So a readable call keeps its values even if they break the
schema, unless the client itself demanded that schema.
"""

from dataclasses import replace

from toolcall_proxy.constraints.constraint import constrain, constrain_arguments
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.events import Cause
from toolcall_proxy.generation.actions import MAX_RETRIES, Retry, TurnState
from toolcall_proxy.generation.continuation import closer_after
from toolcall_proxy.generation.output import TurnOutput, WrittenCall
from toolcall_proxy.generation.rules.ambiguity import retry_ambiguous_value
from toolcall_proxy.generation.rules.rewinding import header_of, rewind_point, skip_space
from toolcall_proxy.generation.validation import is_forbidden

# What a stream has sent must be written again to the letter, which a model does only if that text is short.
_MAX_SENT_CHARACTERS = 500


def retry(state: TurnState) -> Retry | None:
    """The retry for the first fault that has one left."""
    for index in range(state.holdback.calls_passed, len(state.output.calls)):
        for rule in (_retry_unreadable_call, retry_ambiguous_value, _retry_strict_call):
            if action := rule(state, index):
                return action
    return _retry_answer(state)


def _retry_unreadable_call(state: TurnState, index: int) -> Retry | None:
    """For a malformed call, and for one with JSON that broke inside a tag."""
    old, call = state.output, state.output.calls[index]
    if not call.unreadable or state.attempts("malformed_call", index) >= MAX_RETRIES:
        return None
    if not (point := rewind_point(state, old, index)):
        return None
    keep, add = point.keep, point.add
    if _is_partly_sent(state, index) and not call.complete and call.parsed.fault - keep > _MAX_SENT_CHARACTERS:
        return None
    failed = state.rejected if state.attempts("malformed_call", index) else None
    if failed and len(failed.calls) > index and failed.calls[index].unreadable:
        # A retry that broke further on is rewound only to its own fault.
        further = rewind_point(state, failed, index)
        if further and further.name == point.name and further.keep >= keep + len(add):
            add = failed.raw[keep : further.keep] + further.add

    def accepts(new: TurnOutput) -> bool:
        if not _keeps_other_calls(state, new, index) or (fixed := new.calls[index]).unreadable:
            return False
        keys = [argument.key for argument in fixed.parsed.arguments]
        kept = [argument for argument in call.parsed.arguments if argument.end and argument.end <= keep]
        return (
            fixed.name == (point.name or fixed.name)
            and fixed.parsed.arguments[: len(kept)] == kept
            and {argument.key for argument in kept}.isdisjoint(keys[len(kept) :])  # A repeat would replace the value.
            and not (point.needs_arguments and fixed.arguments == "{}")
            and (point.key is None or fixed.has_value(point.key, may_be_empty=point.may_be_empty))
        )

    return Retry(cause="malformed_call", fault=index, keep=keep, add=add, accepts=accepts)


def _retry_strict_call(state: TurnState, index: int) -> Retry | None:
    call = state.output.calls[index]
    tool = next((tool for tool in state.chat.callable_tools if tool.strict and tool.name == call.name), None)
    if not (tool and call.violations) or _is_partly_sent(state, index):
        return None
    if state.attempts("invalid_arguments", index) >= MAX_RETRIES:
        return None
    # The constraint is in the format's first syntax, so a header that was written in another one is replaced.
    raw, parsed = state.output.raw, call.parsed
    keep = skip_space(raw, parsed.start)
    add = header_of(state.format, parsed, call.name, index)
    if parsed.body is not None and parsed.syntax == state.format.call[0] and raw.startswith(add.rstrip(), keep):
        keep, add = keep + len(add.rstrip()), add[len(add.rstrip()) :]

    def accepts(new: TurnOutput) -> bool:
        if not _keeps_other_calls(state, new, index):
            return False
        return new.calls[index].name == call.name and not (new.calls[index].violations or new.calls[index].unchecked)

    constraint = constrain_arguments(state.chat, state.format, tool, state.limits.support)
    return Retry(cause="invalid_arguments", fault=index, keep=keep, add=add, constraint=constraint, accepts=accepts)


def _retry_answer(state: TurnState) -> Retry | None:
    """For a turn that lacks the call which `tool_choice` demands, or whose answer breaks `response_format`.

    The reasoning stays, and the model answers again under the request's own constraint.
    """
    chat, output = state.chat, state.output
    forced = chat.choice.mode == "required"
    no_call = forced and (
        not output.calls or any(one.complete and is_forbidden(chat, one.name) for one in output.calls)
    )
    cause: Cause = "no_call" if no_call else "invalid_answer"
    if not (no_call or output.answer_violations) or state.holdback.answer_begun or state.attempts(cause) >= MAX_RETRIES:
        return None
    last = state.attempts(cause) == MAX_RETRIES - 1
    # A backend that has ignored its grammar twice gets the call's opening written for it.
    support = "nothing" if no_call and last and state.limits.support == "grammar" else state.limits.support
    keep, add, start = 0, "", state.prompt.completion.start
    if spans := output.parser.reasoning_spans:
        keep = min(spans[-1][1] or 0, output.open_length)
        add, start = closer_after(state, output.raw[:keep]), Start.AFTER_REASONING

    def accepts(new: TurnOutput) -> bool:
        if any(not one.complete or is_forbidden(chat, one.name) for one in new.calls):
            return False
        return bool(new.calls) or not (forced or new.answer_violations or new.answer_unchecked)

    constraint = constrain(chat, state.format, start, False, support)
    action = Retry(cause=cause, keep=keep, add=add, constraint=constraint, accepts=accepts)
    if last and not no_call:
        return replace(action, note=f"Mind the schema of your answer. {output.answer_violations[0].message}")
    return action


def _keeps_other_calls(state: TurnState, new: TurnOutput, index: int) -> bool:
    """Whether the retried call is complete, and each call that had no fault has come again with the same values."""
    old, strict = state.output, {tool.name for tool in state.chat.callable_tools if tool.strict}

    def is_settled(call: WrittenCall) -> bool:
        return call.complete and not call.unreadable and not (call.violations and call.name in strict)

    if len(new.calls) <= index or not new.calls[index].complete:
        return False
    later = (call.meaning for call in new.calls[index + 1 :])
    same_before = [call.meaning for call in new.calls[:index]] == [call.meaning for call in old.calls[:index]]
    return same_before and all(call.meaning in later for call in old.calls[index + 1 :] if is_settled(call))


def _is_partly_sent(state: TurnState, index: int) -> bool:
    return state.holdback.partly_sent and index == state.holdback.calls_passed
