"""Derives a tool call format from the way a template renders past turns, without knowing any model's markers.

A turn with two calls is split into five parts: head, first body, gap, second body and tail. The gap contains a call's
closer, which also begins the tail, and a call's opener, which also ends the head. The rest of the head and the tail are
the markers of the section around all calls. The markers of arguments are found in the same way, from a call with two
arguments.

If the gap can be split in several places, each split gives a candidate format. The result is the first candidate that
also parses probes which it was not derived from.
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
_MAX_CANDIDATES = 12  # The number is limited because each candidate's markers must be compiled.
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
# A marker around reasoning or an answer is a tag. Some models follow it with a word, and a second tag or a newline.
_MARKER = re.compile(rf"\s*(?:{TAG})(?:[a-z_]+(?:{TAG}|\n))?")


class _Body(NamedTuple):
    """The position of one call's body in a text, and the parts of the format that the body reveals."""

    start: int
    end: int
    call: CallSyntax
    argument: Argument | None = None
    strings: Strings | None = None


def derive(prober: Prober) -> Format | None:
    """Derive a format from the template's past calls. Return None if no candidate parses them correctly."""
    sample = call_sample(prober, [CALL, SIBLING]) or call_sample(prober)
    if not sample:
        return None
    prose = derive_prose(prober)
    candidates = (format for format in _candidates(prober, sample, prose) if not any(mistakes(format)))
    format = next(
        (candidate for candidate in itertools.islice(candidates, _MAX_CANDIDATES) if _round_trips(candidate, prober)),
        None,
    )
    return format and replace(format, end=control_tokens.turn_end_tokens(prober, format))


def derive_from(sample: Sample) -> Format | None:
    """Derive a format from a single sample. Return None if no candidate parses that sample correctly."""
    formats = _candidates(None, sample, Format(names=(NAME,), reasoning=THINK_TAGS))
    return next(
        (
            candidate
            for candidate in formats
            if not any(mistakes(candidate)) and sample.calls_match(sample.parse_with(candidate))
        ),
        None,
    )


def _round_trips(format: Format, prober: Prober) -> bool:
    """Whether the format parses turns that it was not derived from, as far as the template can render them."""
    samples = [call_sample(prober, calls) for calls in ([_AWKWARD], [_EMPTY], [SIBLING, _AWKWARD])]
    for sample in filter(None, samples):
        answer = sample.parse_with(format)
        if not sample.calls_match(answer) or answer.content.strip() or answer.reasoning.strip():
            return False
    return bool(samples[0]) and parses_reasoning(format, prober)


def parses_reasoning(format: Format, prober: Prober) -> bool:
    """Whether the format parses past reasoning as the template renders it. True if the template renders none."""
    sample = call_sample(prober, [SIBLING], prober.thought) if prober.thought else None
    if not sample:
        return True
    answer = sample.parse_with(format)
    return answer.reasoning.strip() == THOUGHT and not answer.content.strip()


def derive_prose(prober: Prober) -> Format:
    """Derive the markers of reasoning, of the answer and of a message's start. The result has no call syntax yet."""
    answer = answer_sample(prober)
    thought = call_sample(prober, fields=prober.thought) if prober.thought else None
    later = "".join(sample.text for sample in (thought, call_sample(prober, [CALL, SIBLING])) if sample)
    # The first marker is removed, because it ends the user's turn.
    start = _MARKER.sub("", generation_prompt(prober), count=1).strip()
    start = start if re.search(TAG, start) and start in later else ""
    reasoning = thought and _around(THOUGHT, thought)
    format = Format(names=(NAME,), reasoning=(reasoning,) if reasoning else THINK_TAGS, message_start=start)
    content = _around(ANSWER, answer._replace(text=_without_empty_prose(answer.text, format)))
    beside = call_sample(prober, fields={"content": ANSWER})
    # Some templates wrap the content only in a message that also has calls.
    if not content and beside and probes.TOOL in beside.text.partition(ANSWER)[2]:
        content = _around(ANSWER, beside._replace(text=_without_empty_prose(beside.text, format)))
    return replace(format, content=content)


def _around(mark: str, sample: Sample) -> Pair | None:
    """Return the markers around the probe's reasoning or answer.

    Reasoning markers may be plain words, and the opener may be in the sample's header.
    """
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
    """Remove the markers of empty reasoning and of an empty answer from the start of the text."""
    pairs = [*format.reasoning, *([format.content] if format.content and not format.channels else [])]
    for marker in (marker.strip() for pair in pairs for marker in (pair.open[0], pair.close[0])):
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text if format.channels else text.lstrip()


def _candidates(prober: Prober | None, sample: Sample, prose: Format) -> Iterator[Format]:
    """Yield the formats that could have produced the sample. `prose` supplies the markers that are not about calls."""
    text = _without_empty_prose(sample.text, prose)
    ends = control_tokens.answer_end_tokens(prober, prose) if prober else ()
    number = call_sample(prober, [_NUMBER]) if prober else None
    second_bodies = _bodies(text, SIBLING, "") if len(sample.calls) > 1 else itertools.repeat(None)
    for first_body, second_body in zip(_bodies(text, CALL, number.text if number else ""), second_bodies, strict=False):
        head, gap, tail = (
            text[: first_body.start],
            text[first_body.end : second_body.start] if second_body else None,
            text[(second_body or first_body).end :],
        )
        head, gap, tail = _with_holes(head, gap, tail)
        cut = min((at for end in ends if (at := tail.find(end)) >= 0), default=len(tail))
        format = replace(prose, argument=first_body.argument, strings=first_body.strings)
        if (
            first_body.argument
            and prober
            and (awkward := call_sample(prober, [_AWKWARD]))
            and "<![CDATA[" in awkward.text
        ):
            format = replace(format, argument=replace(first_body.argument, cdata=True))
        for call, section, rest in _frames(first_body.call, head, gap, tail[:cut], prose):
            end = _MARKER.match(rest)
            framed = replace(format, call=(call,), section=section, end=(*ends, *([end[0].strip()] if end else [])))
            framed = _with_wrapper(framed)
            yield replace(framed, examples=(write_calls(framed, [("forecast", {"city": "Oslo", "days": 2})]),))


def _with_holes(head: str, gap: str | None, tail: str) -> tuple[str, str | None, str]:
    """Replace the parts that differ between calls (name, id and number) by holes such as `{name}`."""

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
    """Yield each way to frame a call: its syntax with markers, the section if any, and the unused rest of the tail."""
    if "{name}" not in head and (gap is None or not gap.strip(",; \n")):  # All calls share one opener.
        bracket, end = re.search(r"\[\s*\Z", head), re.match(r"\s*\]", tail)
        listing = "{calls}"
        if bracket and end:
            listing, head, tail = f"{bracket[0]}{{calls}}{end[0]}", head[: bracket.start()], tail[end.end() :]
        closer, rest = _closer_for(head, tail)
        if gap is not None or listing != "{calls}":
            call = replace(call, list=listing, separator=gap or ", ")
        yield _with_markers(call, head, closer, prose), None, rest
    elif gap is None:
        closer, rest = _closer_for(head, tail)
        yield _with_markers(call, head, closer, prose), None, rest
    else:
        for closer, separator, opener in _splits(head, gap, tail):
            outer, rest = _without_end(head, opener), _without_start(tail, closer)
            if outer.isspace():
                outer, opener, separator = "", outer + opener, separator.removesuffix(outer)
            section_closer, rest = _closer_for(outer, rest)
            marked = _with_markers(replace(call, separator=separator), opener, closer, prose)
            if section_closer.strip():
                yield marked, Pair((outer,), (section_closer,)), rest
            else:  # Without a closer there is no section, only a longer opener for the first call.
                yield replace(marked, open=tuple(dict.fromkeys((outer + opener, opener)))), None, rest


def _with_markers(call: CallSyntax, opener: str, closer: str, prose: Format) -> CallSyntax:
    # If the opener is plain words, a call is recognised only when it names an offered tool.
    bare = not re.search(r"[<\[]", opener) and not prose.channels
    call = replace(call, separator=call.separator or prose.message_start)
    return replace(call, open=(opener,), close=(closer,) if closer.strip() else (), bare=bare)


def _closer_for(opener: str, tail: str) -> tuple[str, str]:
    """Split the tail into the closer for this opener and the rest, which may be a token that ends a turn of calls."""
    if not opener.strip():
        return "", tail
    tags = [*re.finditer(TAG, tail)]
    if tags and len(tags) > opener.count("<") + opener.count("["):
        cut = tags[opener.count("<") + opener.count("[")].start()
        return tail[:cut].rstrip(), tail[cut:]
    return tail.rstrip(), ""


def _splits(head: str, gap: str, tail: str) -> list[tuple[str, str, str]]:
    """Return the ways to split the gap into closer, separator and opener, with the likeliest first."""
    parts, before, after = ([token for token in TOKEN.finditer(text) if token[0].strip()] for text in (gap, head, tail))
    closing = _shared_count(parts, after)
    opening = len(parts) - _shared_count(parts[::-1], before[::-1])
    offsets = [token.start() for token in parts] + [len(gap)]
    if closing < opening:
        end = parts[closing - 1].end() if closing else 0
        return [(gap[:end], gap[end : offsets[opening]], gap[offsets[opening] :])]
    firsts = {token[0] for token in parts[:1] + before[:1]}

    def likelihood(cut: int) -> tuple[bool, ...]:
        closer, opener = gap[: offsets[cut]], gap[offsets[cut] :]
        closer_is_complete = not closer or closer.rstrip().endswith((">", "]", "}"))
        return bool(opener), closer_is_complete, closer.endswith("\n"), bool(opener) and parts[cut][0] in firsts

    cuts = sorted(range(closing, opening - 1, -1), key=likelihood, reverse=True)
    return [
        (closer := gap[: offsets[cut]].rstrip(), gap[len(closer) : offsets[cut]], gap[offsets[cut] :]) for cut in cuts
    ]


def _shared_count(ours: list[re.Match[str]], theirs: list[re.Match[str]]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], zip(ours, theirs, strict=False)))


def _whitespace_tolerant(marker: str) -> str:
    return r"\s*".join(re.escape(token) for token in TOKEN.findall(marker) if token.strip())


def _without_end(text: str, marker: str) -> str:
    return re.sub(rf"{_whitespace_tolerant(marker)}\s*\Z", "", text, count=1)


def _without_start(text: str, marker: str) -> str:
    return re.sub(rf"\A\s*{_whitespace_tolerant(marker)}", "", text, count=1) if marker.strip() else text


def _with_wrapper(format: Format) -> Format:
    """Turn an outer element around each call into the format's wrapper, so that a call is also parsed without it."""
    call = format.call[0]
    outer = re.match(r"<([^<>\s{}]+)>\s*(?=<)", call.open[0])
    closer = outer and call.close and re.search(rf"(?<=>)\s*</{re.escape(outer[1])}>\Z", call.close[0])
    if not outer or not closer or format.section or call.list:
        return format
    inner = replace(call, open=(call.open[0][outer.end() :],), close=(call.close[0][: closer.start()],))
    return replace(format, wrapper=Pair((outer[0],), (closer[0],)), call=(inner,))


def _bodies(text: str, call: ProbeCall, with_number: str) -> Iterator[_Body]:
    """Yield the possible readings of one call's body.

    `with_number` is a turn whose second argument is a number. It shows whether the syntax depends on a value's type.
    """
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
    """Yield the readings of a body in which each argument has markers of its own, as in XML."""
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
    """Compare the markers of a string and of a number, and put a hole wherever a word depends on the type."""
    string_parts, number_parts = (re.split(r"(\w+)", text) for text in (of_string, of_number))
    if len(string_parts) != len(number_parts):
        return of_string
    holes = {"true": "{is_string}"}
    return "".join(
        string_part if string_part == number_part else holes.get(string_part, "{type}")
        for string_part, number_part in zip(string_parts, number_parts, strict=True)
    )


def _json_objects(text: str) -> Iterator[tuple[int, int, Any]]:
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        yield brace.start(), end, value


def _object_spelling(holder: dict[str, Any], call: ProbeCall) -> str:
    """Return the pattern of the JSON object that holds a call, or an empty string if it is the default pattern.

    The arguments go last, because they are streamed. The `id` is left out.
    """
    name, arguments = call
    members = []
    for key, value in sorted(holder.items(), key=lambda item: item[1] == arguments):
        written = "{arguments}" if value == arguments else re.sub(r"\b0\b|probe000\d", "{index}", write_json(value))
        members += [f"{write_json(key)}: {written}".replace(name, "{name}")] if key != "id" else []
    spelling = f"{{{', '.join(members)}}}"
    return "" if spelling == DEFAULT_OBJECT else spelling
