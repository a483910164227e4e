"""Makes samples of a model's output from its chat template, for detecting and deriving the tool call format.

A sample is the assistant's turn, cut out of a rendered probe. If the template renders no past calls, a sample is built
from the example in its instructions instead.
"""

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
_COMPARED_ENDING = 20

_KEY = r"""["'](name|arguments|parameters)["']\s*:"""
_JSON_CALL = re.compile(
    rf"\{{\s*{_KEY}(?:(?!{probes.TOOL}|{probes.DESCRIPTION}|description).){{1,120}}?{_KEY}", re.DOTALL
)
_PYTHON_CALLS = re.compile(r"\[\s*\w+\(\w+=")
_OPENER = re.compile(rf"""(?P<opener>{TAG}|```\w*|\{{\s*"\w+"\s*:)?\s*(?P<list>\[)?\s*\Z""")


class Sample(NamedTuple):
    """An assistant turn as the model would generate it, and the calls that a parser should find in it."""

    header: str  # The text between the user's question and the first text that the model generates.
    text: str  # The rest of the turn, possibly with some of the text that follows it.
    calls: Sequence[ProbeCall] = ()

    def parse_with(self, format: Format) -> Answer:
        """Parse the text with this format, up to the first of the format's end tokens that follows all calls."""
        header, text = self.header, self.text
        if format.channels and format.message_start in header:
            header, text = "", header.rpartition(format.message_start)[2] + text
        last = max([0, *(at for name, keys in self.calls for at in (text.find(name), *map(text.rfind, keys)))])
        text = text[: min((at for end in format.end if (at := text.find(end, last)) >= 0), default=None)]
        tools = {call[0]: probes.tool(call)["function"]["parameters"] for call in self.calls}
        parser = FormatParser(format, tools, start_of(format, header))
        return fold(parser.feed(text) + parser.finish("stop"))

    def calls_match(self, answer: Answer) -> bool:
        """Whether the parsed answer has exactly this sample's calls.

        Calls do not count if the parser recovered them from another format's markers or from a garbled opener.
        """
        if not {"foreign_call", "garbled_opener"}.isdisjoint(answer.repairs):
            return False
        return [(call.name, json.loads(call.arguments)) for call in answer.calls] == [*self.calls]


def answer_sample(prober: Prober) -> Sample:
    """Return a sample of a plain answer, without tool calls."""
    return _split_header(
        prober, _after_question(prober.chat([probes.tool()]) or prober.chat(), FOLLOW_UP), [probes.CALL]
    )


def call_sample(
    prober: Prober, calls: Sequence[ProbeCall] = (probes.CALL,), fields: Json | None = None, id: str = probes.ID
) -> Sample | None:
    """Return a sample with these calls and message fields, or None if the template leaves any of them out."""
    variables = prober.thinking if fields == prober.thought else {}
    turn = _after_question(prober.tool_turn(fields, calls=calls, id=id, **variables), RESULT)
    marks = [*(fields or {}).values(), *(key for _, arguments in calls for key in arguments)]
    if not turn or any(turn.count(mark) < marks.count(mark) for mark in marks):
        return None
    # The same conversation without results shows where the turn ends. Any further text is the result's header.
    messages, tools = [say("user", QUESTION), calling(calls, fields, id)[0]], [*map(probes.tool, calls)]
    last = _after_question(prober.render(*messages, tools=tools, add_generation_prompt=False, **variables), RESULT)
    own = turn[: _shared_length(turn, last)]
    if last.rstrip().endswith(own[-_COMPARED_ENDING:]) and calls[-1][0] in own:
        turn = own
    return _split_header(prober, _without_misprints(turn, calls), calls)._replace(calls=calls)


def generation_prompt(prober: Prober, calls: Sequence[ProbeCall] = (probes.CALL,)) -> str:
    """Return the text that the template writes after the user's question to start the model's turn."""
    question = say("user", QUESTION)
    return _after_question(prober.render(question, tools=[*map(probes.tool, calls)]) or prober.render(question), RESULT)


def example_in(instructions: str) -> Sample | None:
    """Find a JSON or Python call in a template's instructions, and return the probe's call in the same syntax."""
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


def _after_question(prompt: str, end: str) -> str:
    return prompt.rpartition(QUESTION)[2].partition(end)[0]


def _split_header(prober: Prober, turn: str, calls: Sequence[ProbeCall]) -> Sample:
    """Split a turn into header and text. The header is the prefix that the turn shares with the generation prompt."""
    prompt = generation_prompt(prober, calls)
    length = _shared_length(turn, prompt)
    answer = _after_question(prober.chat([*map(probes.tool, calls)]), ANSWER)
    # Some templates write no generation prompt, or one that differs from the start of their past turns. The header is
    # then the prefix that two past turns share.
    if not re.search(rf"{TAG}|\w", prompt[_shared_length(prompt, _user_end(prober)) : _shared_length(prompt, turn)]):
        length = max(length, _shared_length(turn, answer) if ANSWER not in turn else 0)
    # A single marker may consist of a tag, a word and a tag. If the two texts first differ inside such a marker, the
    # header ends before the marker.
    if prompt[_shared_length(prompt, turn) :][:1].isalpha() and (tag := re.search(rf"(?:{TAG})\Z", turn[:length])):
        length = tag.start()
    return Sample(turn[:length], turn[length:])


def _user_end(prober: Prober) -> str:
    return _after_question(prober.render(say("user", QUESTION), add_generation_prompt=False), RESULT)


def _shared_length(text: str, other: str) -> int:
    """Return the length, in `text`, of the prefix that both texts share. Whitespace is ignored."""
    ours, theirs = ([token for token in TOKEN.finditer(side) if token[0].strip()] for side in (text, other))
    length = 0
    for token, other_token in zip(ours, theirs, strict=False):
        if token[0] != other_token[0]:
            break
        length = token.end()
    return length


def _without_misprints(turn: str, calls: Sequence[ProbeCall]) -> str:
    """Correct arguments that the template prints in a way in which no model generates them.

    Templates print a Python dict or twice-encoded JSON in place of JSON, or a Python call without quotes or commas.
    """
    for (name, arguments), following in zip(calls, [*calls[1:], None], strict=True):
        if arguments:
            turn = turn.replace(repr(arguments), write_json(arguments)) if f"{name}(" not in turn else turn
            turn = turn.replace(write_json(write_json(arguments)), write_json(arguments))
        end = turn.find(following[0]) if following else len(turn)
        if call := re.compile(rf"{re.escape(name)}\(\s*\w+\s*=.*\)", re.DOTALL).search(turn, 0, end):
            keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            turn = f"{turn[: call.start()]}{name}({keywords}){turn[call.end() :]}"
    return turn
