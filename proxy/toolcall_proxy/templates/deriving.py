"""Deriving a format from the way a template writes past turns. It knows no model's markers.

Two calls are written as head, body, gap, body, tail. The gap holds a call's closer, which also begins the tail, and
its opener, which also ends the head; what is left outside is the section. Two arguments give their markers in the
same way. Where a gap can be split in several places, each split is a candidate, and the first that reads back other
probes than these is the format.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolcall_proxy.formats.catalogue import THINK_TAGS, mistakes
from toolcall_proxy.formats.definition import DEFAULT_OBJECT, Argument, CallSyntax, Format, Pair, Strings, fill
from toolcall_proxy.formats.writing import write_calls, write_json
from toolcall_proxy.templates import control_tokens, probes
from toolcall_proxy.templates.probes import ANSWER, CALL, SIBLING, THOUGHT, ProbeCall, Prober
from toolcall_proxy.templates.samples import TAG, TOKEN, Sample, answer_sample, call_sample, generation_prompt

NAME = "derived"
_MAX_CANDIDATES = 12  # each has its markers compiled
_NUMBER: ProbeCall = probes.TOOL, {"first": "ProbeValue", "second": 86420}
_AWKWARD: ProbeCall = (
    "probe_check",
    {
        "alpha": 'Sa "ja", it\'s <i>1 & 2</i>\n\tC:\\dir {é}',
        "beta": "007",
        "delta": -7,
        "gamma": False,
        "items": ["a b", "c"],
        "place": {"near": True, "width": 0.25},
    },
)
_EMPTY: ProbeCall = "probe_empty", {}
# A marker of prose: a tag, with the word and the tag that some add to it.
_MARKER = re.compile(rf"\s*(?:{TAG})(?:[a-z_]+(?:{TAG}|\n))?")


class _Body(NamedTuple):
    """Where one call's body stands in a text, and what it shows of the format."""

    start: int
    end: int
    call: CallSyntax
    argument: Argument | None = None
    strings: Strings | None = None


def derive(prober: Prober) -> Format | None:
    sample = call_sample(prober, [CALL, SIBLING]) or call_sample(prober)
    if not sample:
        return None
    prose = derive_prose(prober)
    candidates = (format for format in _candidates(prober, sample, prose) if not any(mistakes(format)))
    format = next((one for one in itertools.islice(candidates, _MAX_CANDIDATES) if reads_back(one, prober)), None)
    return format and replace(format, end=control_tokens.turn_end_tokens(prober, format))


def derive_from(sample: Sample) -> Format | None:
    """The format of one sample of calls, which it must read back."""
    formats = _candidates(None, sample, Format(names=(NAME,), reasoning=THINK_TAGS))
    return next((one for one in formats if not any(mistakes(one)) and sample.has_calls_of(sample.read_by(one))), None)


def reads_back(format: Format, prober: Prober) -> bool:
    """Whether it reads turns that it was not derived from, as far as the template shows them."""
    samples = [call_sample(prober, calls) for calls in ([_AWKWARD], [_EMPTY], [SIBLING, _AWKWARD])]
    for sample in filter(None, samples):
        answer = sample.read_by(format)
        if not sample.has_calls_of(answer) or answer.content.strip() or answer.reasoning.strip():
            return False
    return bool(samples[0]) and reads_thought(format, prober)


def reads_thought(format: Format, prober: Prober) -> bool:
    sample = call_sample(prober, [SIBLING], prober.thought) if prober.thought else None
    if not sample:
        return True
    answer = sample.read_by(format)
    return answer.reasoning.strip() == THOUGHT and not answer.content.strip()


def derive_prose(prober: Prober) -> Format:
    """A format with no call syntax yet. It has the markers of reasoning, of the answer and of a message's start."""
    answer = answer_sample(prober)
    thought = call_sample(prober, fields=prober.thought) if prober.thought else None
    later = "".join(sample.text for sample in (thought, call_sample(prober, [CALL, SIBLING])) if sample)
    start = _MARKER.sub("", generation_prompt(prober), count=1).strip()  # without the end of the user's turn
    start = start if re.search(TAG, start) and start in later else ""
    reasoning = thought and _around(THOUGHT, thought)
    format = Format(names=(NAME,), reasoning=(reasoning,) if reasoning else THINK_TAGS, message_start=start)
    content = _around(ANSWER, answer._replace(text=_without_empty_prose(answer.text, format)))
    beside = call_sample(prober, fields={"content": ANSWER})
    # Some templates wrap only the text that stands beside calls.
    if not content and beside and probes.TOOL in beside.text.partition(ANSWER)[2]:
        content = _around(ANSWER, beside._replace(text=_without_empty_prose(beside.text, format)))
    return replace(format, content=content)


def _around(mark: str, sample: Sample) -> Pair | None:
    """The markers around the probe's reasoning or answer. Those of reasoning may be words, or stand in the header."""
    before, found, after = sample.text.partition(mark)
    closer = _MARKER.match(after)
    if mark == THOUGHT:
        closer = closer or re.match(r"\s*[^\n{<]+", after)
        if not before.strip():
            before = "".join(re.findall(rf"(?:{_MARKER.pattern})\s*\Z", sample.header + before)).lstrip()
    elif not re.search(TAG, before):
        return None
    return Pair((before.lstrip("\n"),), (closer[0],)) if found and closer and before.strip() else None


def _without_empty_prose(text: str, format: Format) -> str:
    """The text without the markers of empty reasoning and an empty answer at its start."""
    pairs = [*format.reasoning, *([format.content] if format.content and not format.channels else [])]
    for marker in (marker.strip() for pair in pairs for marker in (pair.open[0], pair.close[0])):
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text if format.channels else text.lstrip()


def _candidates(prober: Prober | None, sample: Sample, prose: Format) -> Iterator[Format]:
    text = _without_empty_prose(sample.text, prose)
    ends = control_tokens.answer_end_tokens(prober, prose) if prober else ()
    number = call_sample(prober, [_NUMBER]) if prober else None
    second = _bodies(text, SIBLING, "") if len(sample.calls) > 1 else itertools.repeat(None)
    for one, other in zip(_bodies(text, CALL, number.text if number else ""), second, strict=False):
        head, gap, tail = text[: one.start], text[one.end : other.start] if other else None, text[(other or one).end :]
        head, gap, tail = _with_holes(head, gap, tail)
        cut = min((at for end in ends if (at := tail.find(end)) >= 0), default=len(tail))
        format = replace(prose, argument=one.argument, strings=one.strings)
        if one.argument and prober and (awkward := call_sample(prober, [_AWKWARD])) and "<![CDATA[" in awkward.text:
            format = replace(format, argument=replace(one.argument, cdata=True))
        for call, section, rest in _frames(one.call, head, gap, tail[:cut], prose):
            end = _MARKER.match(rest)
            framed = replace(format, call=(call,), section=section, end=(*ends, *([end[0].strip()] if end else [])))
            framed = _with_wrapper(framed)
            yield replace(framed, examples=(write_calls(framed, [("forecast", {"city": "Oslo", "days": 2})]),))


def _with_holes(head: str, gap: str | None, tail: str) -> tuple[str, str | None, str]:
    """The texts around the bodies, with holes for what differs from call to call."""

    def general(text: str) -> str:
        text = re.sub(f"{CALL[0]}|{SIBLING[0]}", "{name}", text)
        return re.sub(fill(probes.ID, ordinal=r"\d"), "{id}", text)

    head, gap, tail = general(head), gap and general(gap), general(tail)
    for first, hole in ((0, "{index}"), (1, "{ordinal}")):
        number, next_number = (re.compile(rf"(?<![^\W_]){value}\b(?![|｜]>)") for value in (first, first + 1))
        if number.search(head) and (gap is None or next_number.search(gap)):
            return number.sub(hole, head), gap and next_number.sub(hole, gap), tail
    return head, gap, tail


def _frames(
    call: CallSyntax, head: str, gap: str | None, tail: str, prose: Format
) -> Iterator[tuple[CallSyntax, Pair | None, str]]:
    """The call with its markers, the section if there is one, and what is left of the tail."""
    if "{name}" not in head and (gap is None or not gap.strip(",; \n")):  # the calls share one opener
        bracket, end = re.search(r"\[\s*\Z", head), re.match(r"\s*\]", tail)
        listing = "{calls}"
        if bracket and end:
            listing, head, tail = f"{bracket[0]}{{calls}}{end[0]}", head[: bracket.start()], tail[end.end() :]
        closer, rest = _closer_for(head, tail)
        if gap is not None or listing != "{calls}":
            call = replace(call, list=listing, separator=gap or ", ")
        yield _marked(call, head, closer, prose), None, rest
    elif gap is None:
        closer, rest = _closer_for(head, tail)
        yield _marked(call, head, closer, prose), None, rest
    else:
        for closer, separator, opener in _splits(head, gap, tail):
            outer, rest = _without_end(head, opener), _without_start(tail, closer)
            if outer.isspace():
                outer, opener, separator = "", outer + opener, separator.removesuffix(outer)
            section_closer, rest = _closer_for(outer, rest)
            marked = _marked(replace(call, separator=separator), opener, closer, prose)
            if section_closer.strip():
                yield marked, Pair((outer,), (section_closer,)), rest
            else:  # what has no closer is no section, only a longer opener for the first call
                yield replace(marked, open=tuple(dict.fromkeys((outer + opener, opener)))), None, rest


def _marked(call: CallSyntax, opener: str, closer: str, prose: Format) -> CallSyntax:
    bare = not re.search(r"[<\[]", opener) and not prose.channels  # an opener of plain words must name an offered tool
    call = replace(call, separator=call.separator or prose.message_start)
    return replace(call, open=(opener,), close=(closer,) if closer.strip() else (), bare=bare)


def _closer_for(opener: str, tail: str) -> tuple[str, str]:
    """As much of the tail as can close this opener, and the rest, which may be a token that ends a turn of calls."""
    if not opener.strip():
        return "", tail
    tags = [*re.finditer(TAG, tail)]
    if tags and len(tags) > opener.count("<") + opener.count("["):
        cut = tags[opener.count("<") + opener.count("[")].start()
        return tail[:cut].rstrip(), tail[cut:]
    return tail.rstrip(), ""


def _splits(head: str, gap: str, tail: str) -> list[tuple[str, str, str]]:
    """The ways to split the gap into closer, separator and opener, with the likeliest first."""
    parts, before, after = ([token for token in TOKEN.finditer(text) if token[0].strip()] for text in (gap, head, tail))
    closing = _shared(parts, after)
    opening = len(parts) - _shared(parts[::-1], before[::-1])
    offsets = [token.start() for token in parts] + [len(gap)]
    if closing < opening:
        end = parts[closing - 1].end() if closing else 0
        return [(gap[:end], gap[end : offsets[opening]], gap[offsets[opening] :])]
    firsts = {token[0] for token in parts[:1] + before[:1]}

    def likelihood(cut: int) -> tuple[bool, ...]:
        closer, opener = gap[: offsets[cut]], gap[offsets[cut] :]
        whole = not closer or closer.rstrip().endswith((">", "]", "}"))
        return bool(opener), whole, closer.endswith("\n"), bool(opener) and parts[cut][0] in firsts

    cuts = sorted(range(closing, opening - 1, -1), key=likelihood, reverse=True)
    return [
        (closer := gap[: offsets[cut]].rstrip(), gap[len(closer) : offsets[cut]], gap[offsets[cut] :]) for cut in cuts
    ]


def _shared(ours: list[re.Match[str]], theirs: list[re.Match[str]]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], zip(ours, theirs, strict=False)))


def _loosely(marker: str) -> str:
    return r"\s*".join(re.escape(token) for token in TOKEN.findall(marker) if token.strip())


def _without_end(text: str, marker: str) -> str:
    return re.sub(rf"{_loosely(marker)}\s*\Z", "", text, count=1)


def _without_start(text: str, marker: str) -> str:
    return re.sub(rf"\A\s*{_loosely(marker)}", "", text, count=1) if marker.strip() else text


def _with_wrapper(format: Format) -> Format:
    """An element around each call becomes a wrapper, so that a call is also read without it."""
    call = format.call[0]
    outer = re.match(r"<([^<>\s{}]+)>\s*(?=<)", call.open[0])
    closer = outer and call.close and re.search(rf"(?<=>)\s*</{re.escape(outer[1])}>\Z", call.close[0])
    if not outer or not closer or format.section or call.list:
        return format
    inner = replace(call, open=(call.open[0][outer.end() :],), close=(call.close[0][: closer.start()],))
    return replace(format, wrapper=Pair((outer[0],), (closer[0],)), call=(inner,))


def _bodies(text: str, call: ProbeCall, with_number: str) -> Iterator[_Body]:
    """The possible readings of one call's body. `with_number` is a turn whose second argument is a number."""
    name, arguments = call
    first, second = arguments.values()
    objects = [*_json_objects(text)]
    if body := next((span for span in objects if span[2] == arguments), None):
        holders = (span for span in objects if arguments in span[2].values() and name in (*span[2], *span[2].values()))
        start, end, holder = next(holders, (body[0], body[1], None))
        yield _Body(start, end, CallSyntax(("",), object=_object_spelling(holder, call) if holder else ""))
    elif found := re.search(rf"{name}\(.*?{second}'\)", text):
        yield _Body(*found.span(), CallSyntax(("",), body="python"))
    elif found := re.search(rf"\{{\s*first\s*:\s*(\S+?){first}\1.*?{second}\1\s*\}}", text, re.DOTALL):
        strings = Strings(found[1], typed=f"{found[1]}{_NUMBER[1]['second']}" not in with_number)
        yield _Body(*found.span(), CallSyntax(("",), body="bare_keys"), strings=strings)
    elif first in text and second in text and name in text[: text.index(first)]:
        yield from _tagged_bodies(text, call, with_number)


def _tagged_bodies(text: str, call: ProbeCall, with_number: str) -> Iterator[_Body]:
    name, arguments = call
    first, second = arguments.values()
    at = text.rindex(name, 0, text.index(first)) + len(name)
    found = re.compile(rf"(.*?)first(.*?){first}(.*)second(.*?){second}(.*)", re.DOTALL).match(
        text, at, _end_of(text, second)
    )
    if not found:
        return
    head, middle, gap, tail = found[1], found[2], found[3].replace("first", "{key}"), text[found.start(5) :]
    if typed := re.search(rf"second((?:(?!second).)*?){_NUMBER[1]['second']}", with_number, re.DOTALL):
        middle = _with_type_hole(middle, typed[1])
    general_tail = tail.replace("second", "{key}", gap.count("{key}"))
    for closer, separator, opener in _splits(head, gap, general_tail):
        if not separator.strip():
            after = _without_start(general_tail, closer)
            after = after.removeprefix(separator)
            argument = Argument((f"{opener}{{key}}{middle}",), (closer + separator,))
            body = CallSyntax(("",), body="elements" if "{key}" in closer else "tagged")
            yield _Body(at + len(_without_end(head, opener)), len(text) - len(after), body, argument)


def _end_of(text: str, mark: str) -> int:
    return text.index(mark) + len(mark)


def _with_type_hole(of_string: str, of_number: str) -> str:
    ours, theirs = (re.split(r"(\w+)", text) for text in (of_string, of_number))
    if len(ours) != len(theirs):
        return of_string
    holes = {"true": "{is_string}"}
    return "".join(one if one == other else holes.get(one, "{type}") for one, other in zip(ours, theirs, strict=True))


def _json_objects(text: str) -> Iterator[tuple[int, int, Any]]:
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        yield brace.start(), end, value


def _object_spelling(holder: dict[str, Any], call: ProbeCall) -> str:
    """The call's object with holes, and with the arguments last, since they stream. Its `id` is left out."""
    name, arguments = call
    members = []
    for key, value in sorted(holder.items(), key=lambda item: item[1] == arguments):
        written = "{arguments}" if value == arguments else re.sub(r"\b0\b|probe000\d", "{index}", write_json(value))
        members += [f"{write_json(key)}: {written}".replace(name, "{name}")] if key != "id" else []
    spelling = f"{{{', '.join(members)}}}"
    return "" if spelling == DEFAULT_OBJECT else spelling
