"""Converts any history that a client sends into one that the template renders without failing or dropping text.

Each repair depends only on a message and its neighbours, so that a turn's prompt extends the previous turn's.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator

from toolcall_proxy.core.chat import Call, Message
from toolcall_proxy.core.client_json import Json, decode_json
from toolcall_proxy.formats.definition import Format, fill
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.templates.control_tokens import RESULT_CLOSER, RESULT_OPENER
from toolcall_proxy.templates.traits import Traits

# This is the content of a message that is added only because the template requires roles to alternate.
_FILLER = "..."


def to_messages(history: list[Message], traits: Traits, format: Format) -> list[Json]:
    """Convert the history to the dicts that templates read.

    Arguments are decoded, ids take the form that the model expects, and results follow their calls in the same order.
    """
    messages: list[Json] = []
    numbers = itertools.count()
    for turn in _turns(history):
        calls, results = turn[0].calls, _results(turn)
        ids = [_call_id(call, next(numbers), traits, format) for call in calls]
        messages.append(_message(turn[0], ids, traits))
        for call, result in sorted(results.items()):
            messages.append(_result(turn[result]) | {"tool_call_id": ids[call], "name": calls[call].name})
        if len(results) < len(turn) - 1:
            placed = {0, *results.values()}
            messages += (_message(other, [], traits) for position, other in enumerate(turn) if position not in placed)
    return messages


def repair(messages: list[Json], instructions: list[str], traits: Traits, format: Format) -> list[Json]:
    """Rearrange the messages so that the template accepts them, and add `instructions` to the system message."""
    messages = [_result_as_user(message["content"]) if _answers_no_call(message) else message for message in messages]
    leading = list(itertools.takewhile(_is_system_text, messages))
    system = _join(message["content"] for message in leading + [{"content": text} for text in instructions])
    body = list(_repair_calls(messages[len(leading) :], traits, format))
    if not traits.late_system:
        body = [message | {"role": "user"} if _is_system_text(message) else message for message in body]
    if traits.needs_user and not any(map(_is_question, body)):
        body.insert(0, {"role": "user", "content": ""})
    if traits.alternates:
        body = list(_alternate(body))
    users = [position for position, message in enumerate(body) if message["role"] == "user"]
    if not users and not traits.has_system:
        body, users = [{"role": "user", "content": ""}, *body], [0]
    if not leading and not instructions:
        return body
    if traits.has_system and (traits.system_before_results or not users or body[-1]["role"] != "tool"):
        return [{"role": "system", "content": system}, *body]
    # The system text goes into a user message. A template that drops it only after a tool result would have put it in
    # the last user message, so the same is done here. Without a system role, it goes into the first.
    target = users[-1 if traits.has_system else 0]
    body[target] = body[target] | {"content": _join([system, body[target]["content"]])}
    return body


def _answers_no_call(message: Json) -> bool:
    return message["role"] == "tool" and "tool_call_id" not in message


def _is_system_text(message: Json) -> bool:
    return message["role"] == "system" and "tools" not in message


def _is_question(message: Json) -> bool:
    """Whether this is a real user message. Templates that search for one skip tool results written as user text."""
    return bool(message["role"] == "user" and not message["content"].lstrip().startswith(RESULT_OPENER))


def _turns(history: list[Message]) -> Iterator[list[Message]]:
    """Split the history before each assistant message."""
    turn = history[:1]
    for message in history[1:]:
        if message.role == "assistant":
            yield turn
            turn = []
        turn.append(message)
    yield turn


def _results(turn: list[Message]) -> dict[int, int]:
    """Map each call's index to its result's index in the turn. Results with unknown ids go to the remaining calls."""
    waiting: dict[str, list[int]] = {}
    for position, call in reversed([*enumerate(turn[0].calls)]):
        waiting.setdefault(call.id, []).append(position)
    found, unmatched = {}, []
    for position, message in enumerate(turn):
        if message.role == "tool" and waiting.get(message.call_id):
            found[waiting[message.call_id].pop()] = position
        elif message.role == "tool":
            unmatched.append(position)
    return (
        found | dict(zip(sorted(itertools.chain(*waiting.values())), unmatched, strict=False)) if unmatched else found
    )


def _result(message: Message) -> Json:
    """Its `notes` are kept apart from its content until both have been escaped."""
    written: Json = {"role": "tool", "content": message.content}
    return written | {"notes": message.notes} if message.notes else written


def _message(message: Message, ids: list[str], traits: Traits) -> Json:
    # This result answers no call. `repair` makes it a user message, after its text has been escaped as a result.
    if message.role == "tool":
        return _result(message)
    written: Json = {"role": message.role, "content": message.content}
    if message.name:
        written["name"] = message.name
    if message.loads:
        written["tools"] = [*message.loads]
    if message.reasoning:
        written[traits.reasoning_field] = message.reasoning
    if ids:
        written["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call.arguments)}}
            for id, call in zip(ids, message.calls, strict=True)
        ]
    return written


def _arguments(text: str) -> Json:
    """Decode a past call's arguments, and wrap invalid ones in `raw_arguments`.

    Clients send a model's malformed arguments back, so rejecting them would block the conversation for good.
    """
    try:
        value = decode_json(text.strip() or "null")
        value = decode_json(value) if isinstance(value, str) else value
    except ValueError:
        value = text
    return value if isinstance(value, dict) else {} if value is None else {"raw_arguments": text}


def _call_id(call: Call, number: int, traits: Traits, format: Format) -> str:
    if format.call_id:
        return fill(format.call_id, name=call.name, index=number, ordinal=number + 1)
    if traits.short_ids and not re.fullmatch("[A-Za-z0-9]{9}", call.id):
        return hashlib.sha256(f"{number}{call.id}".encode()).hexdigest()[:9]
    return call.id or f"call_{number}"


def _repair_calls(messages: list[Json], traits: Traits, format: Format) -> Iterator[Json]:
    """Rewrite the calls and results that the template cannot render as they are."""
    position = 0
    while position < len(messages):
        message, start = messages[position], position + 1
        position = start
        if "tool_calls" not in message:
            yield message
            continue
        while position < len(messages) and messages[position]["role"] == "tool":
            position += 1
        for call_message, results in _split(message, messages[start:position], traits):
            yield from _write_calls(call_message, traits, format)
            if results and not traits.writes_results:
                yield _result_as_user(*(result["content"] for result in results))
            else:
                yield from results


def _split(message: Json, results: list[Json], traits: Traits) -> Iterator[tuple[Json, list[Json]]]:
    """Make a separate turn of each call and its result, if the template renders only one call in a message."""
    if traits.parallel_calls or not traits.writes_calls:
        yield message, results
        return
    remaining = results[::-1]
    for call in message["tool_calls"]:
        answered = remaining and remaining[-1]["tool_call_id"] == call["id"]
        yield message | {"tool_calls": [call]}, [remaining.pop()] if answered else []
        message = {"role": "assistant", "content": ""}


def _write_calls(message: Json, traits: Traits, format: Format) -> Iterator[Json]:
    """Write the calls as text if the template renders none, or else move any content that it would drop or reject."""
    text, calls = message["content"], message["tool_calls"]
    if not traits.writes_calls:
        written = write_calls(format, [(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        yield rest | {"content": f"{text}\n{written}" if text else written}
        return
    if text and not traits.text_beside_calls and not traits.alternates:
        yield {"role": "assistant", "content": text}
        message = message | {"content": ""}
    elif text and not traits.text_beside_reasoning and traits.reasoning_field in message:
        message = message | {"content": "", traits.reasoning_field: _join([message[traits.reasoning_field], text])}
    yield message


def _result_as_user(*results: str) -> Json:
    return {"role": "user", "content": "\n".join(f"{RESULT_OPENER}\n{text}\n{RESULT_CLOSER}" for text in results)}


def _alternate(messages: list[Json]) -> Iterator[Json]:
    """Make user and assistant alternate, beginning with the user. Calls and their results do not count as a turn."""
    expected_role = "user"
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role not in ("user", "assistant"):
            yield from run
            continue
        if role != expected_role:
            yield {"role": expected_role, "content": _FILLER}
        texts: list[str] = []
        for message in run:
            texts.append(message["content"])
            if "tool_calls" in message:
                yield message | {"content": _join(texts)}
                texts = []
        if texts:
            yield run[-1] | {"content": _join(texts) or _FILLER}
        expected_role = "user" if role == "assistant" and texts else "assistant"


def _join(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
