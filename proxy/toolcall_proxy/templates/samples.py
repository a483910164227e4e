"""Samples of what a model writes. Each is the assistant's turn, cut out of a rendered probe."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from toolcall_proxy.core.answers import Answer, fold
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.formats.writing import write_json
from toolcall_proxy.parsing.parser import FormatParser, start_of
from toolcall_proxy.templates import probes
from toolcall_proxy.templates.probes import ANSWER, FOLLOW_UP, QUESTION, RESULT, ProbeCall, Prober, calling, say

TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{3,32}\]|\[\|\w{1,32}\|\]"
# Texts are compared token by token, since <tool_call> and </tool_call> have too many characters in common.
TOKEN = re.compile(rf"{TAG}|\w+|\s+|.", re.DOTALL)
_ENDING = 20

_KEY = r"""["'](name|arguments|parameters)["']\s*:"""
_JSON_CALL = re.compile(
    rf"\{{\s*{_KEY}(?:(?!{probes.TOOL}|{probes.DESCRIPTION}|description).){{1,120}}?{_KEY}", re.DOTALL
)
_PYTHON_CALLS = re.compile(r"\[\s*\w+\(\w+=")
_OPENER = re.compile(rf"""(?P<opener>{TAG}|```\w*|\{{\s*"\w+"\s*:)?\s*(?P<list>\[)?\s*\Z""")


class Sample(NamedTuple):
    header: str  # what the template writes from the question to the model's first word
    text: str  # from there to the end of the turn, or a little further
    calls: Sequence[ProbeCall] = ()

    def read_by(self, format: Format) -> Answer:
        """Parses the text with this format, up to the first of its end tokens that follows all calls."""
        header, text = self.header, self.text
        if format.channels and format.message_start in header:
            header, text = "", header.rpartition(format.message_start)[2] + text
        last = max([0, *(at for name, keys in self.calls for at in (text.find(name), *map(text.rfind, keys)))])
        text = text[: min((at for end in format.end if (at := text.find(end, last)) >= 0), default=None)]
        tools = {call[0]: probes.tool(call)["function"]["parameters"] for call in self.calls}
        parser = FormatParser(format, tools, start_of(format, header))
        return fold(parser.feed(text) + parser.finish("stop"))

    def has_calls_of(self, answer: Answer) -> bool:
        """A format that finds the calls only by guessing at other markers than its own does not count."""
        if not {"foreign_call", "garbled_opener"}.isdisjoint(answer.repairs):
            return False
        return [(call.name, json.loads(call.arguments)) for call in answer.calls] == [*self.calls]


def answer_sample(prober: Prober) -> Sample:
    return _cut(prober, _between(prober.chat([probes.tool()]) or prober.chat(), FOLLOW_UP), [probes.CALL])


def call_sample(
    prober: Prober, calls: Sequence[ProbeCall] = (probes.CALL,), fields: Json | None = None, id: str = probes.ID
) -> Sample | None:
    """A turn with these calls and message fields. None if the template leaves any of them out."""
    variables = prober.thinking if fields == prober.thought else {}
    turn = _between(prober.tool_turn(fields, calls=calls, id=id, **variables), RESULT)
    marks = [*(fields or {}).values(), *(key for _, arguments in calls for key in arguments)]
    if not turn or any(turn.count(mark) < marks.count(mark) for mark in marks):
        return None
    # The turn ends where the same rendering without results ends. What follows is the result's header.
    messages, tools = [say("user", QUESTION), calling(calls, fields, id)[0]], [*map(probes.tool, calls)]
    last = _between(prober.render(*messages, tools=tools, add_generation_prompt=False, **variables), RESULT)
    own = turn[: _shared_length(turn, last)]
    if last.rstrip().endswith(own[-_ENDING:]) and calls[-1][0] in own:
        turn = own
    return _cut(prober, _without_misprints(turn, calls), calls)._replace(calls=calls)


def generation_prompt(prober: Prober, calls: Sequence[ProbeCall] = (probes.CALL,)) -> str:
    question = say("user", QUESTION)
    return _between(prober.render(question, tools=[*map(probes.tool, calls)]) or prober.render(question), RESULT)


def example_in(instructions: str) -> Sample | None:
    """The probe's call, in the syntax of the JSON or Python example that the instructions give."""
    if example := _JSON_CALL.search(instructions):
        key = next((key for key in example.groups() if key != "name"), "arguments")
        call, start = write_json({"name": probes.TOOL, key: probes.ARGUMENTS}), example.start()
    elif example := _PYTHON_CALLS.search(instructions):
        keywords = ", ".join(f"{key}={value!r}" for key, value in probes.ARGUMENTS.items())
        call, start = f"{probes.TOOL}({keywords})", example.start() + 1
    else:
        return None
    frame = _OPENER.search(instructions, max(0, start - 100), start)
    opener = (frame and frame["opener"]) or ""
    body = f"[{call}]" if frame and frame["list"] else call
    closer = "```" if opener.startswith("`") else "}" if opener.startswith("{") else ""
    if opener[:1] in ("<", "[") and (tag := re.compile(rf"[\]}})]\s*({TAG})").search(instructions, start, start + 500)):
        closer = tag[1] if "/" in tag[1] or "end" in tag[1].lower().replace("im_end", "") else ""
    return Sample("", "\n".join(filter(None, (opener, body, closer))), [probes.CALL])


def _between(prompt: str, end: str) -> str:
    return prompt.rpartition(QUESTION)[2].partition(end)[0]


def _cut(prober: Prober, turn: str, calls: Sequence[ProbeCall]) -> Sample:
    """Splits a turn into header and text. The header is the beginning that it shares with the generation prompt."""
    prompt = generation_prompt(prober, calls)
    length = _shared_length(turn, prompt)
    answer = _between(prober.chat([*map(probes.tool, calls)]), ANSWER)
    # Some templates write no generation prompt, or one unlike their past turns. Then two past turns show the header.
    if not re.search(rf"{TAG}|\w", prompt[_shared_length(prompt, _user_end(prober)) : _shared_length(prompt, turn)]):
        length = max(length, _shared_length(turn, answer) if ANSWER not in turn else 0)
    # One marker may be a tag, a word and a tag. If the two texts differ within it, the header ends before it.
    if prompt[_shared_length(prompt, turn) :][:1].isalpha() and (tag := re.search(rf"(?:{TAG})\Z", turn[:length])):
        length = tag.start()
    return Sample(turn[:length], turn[length:])


def _user_end(prober: Prober) -> str:
    return _between(prober.render(say("user", QUESTION), add_generation_prompt=False), RESULT)


def _shared_length(text: str, other: str) -> int:
    """The length in `text` of the beginning that both texts share, ignoring whitespace."""
    ours, theirs = ([token for token in TOKEN.finditer(one) if token[0].strip()] for one in (text, other))
    length = 0
    for token, other_token in zip(ours, theirs, strict=False):
        if token[0] != other_token[0]:
            break
        length = token.end()
    return length


def _without_misprints(turn: str, calls: Sequence[ProbeCall]) -> str:
    """Corrects arguments that a template prints as a Python dict, or without quotes or commas. No model does so."""
    for (name, arguments), following in zip(calls, [*calls[1:], None], strict=True):
        if arguments:
            turn = turn.replace(repr(arguments), write_json(arguments)) if f"{name}(" not in turn else turn
            turn = turn.replace(write_json(write_json(arguments)), write_json(arguments))
        end = turn.find(following[0]) if following else len(turn)
        if call := re.compile(rf"{re.escape(name)}\(\s*\w+\s*=.*\)", re.DOTALL).search(turn, 0, end):
            keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            turn = f"{turn[: call.start()]}{name}({keywords}){turn[call.end() :]}"
    return turn
