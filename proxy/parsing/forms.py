"""The ways in which a call may be written: those that a format lists, and the slips that follow from them."""

import json
from collections.abc import Iterator

from msgspec.structs import replace

from proxy.core.events import RepairKind
from proxy.formats.schema import ABSENT, DEFAULT_OBJECT, HOLE, CallSyntax, Format, fill, lead
from proxy.parsing.doubt import MarkerDetector
from proxy.parsing.literals import JSON, PYTHON, PYTHON_CALL, bare_key_notation
from proxy.parsing.markers import (
    END,
    NAME,
    SPACE,
    Markers,
    Next,
    Pattern,
    exactly,
    first_token,
    in_sequence,
    loosely,
    token,
    tokens_of,
)

_ANY_CLOSER = [Pattern(r"[}\])]"), Pattern(r"</[^<>\n]{1,64}+>")]


def forms_of(format: Format) -> list["CallForm"]:
    """In the order in which they are tried. One with no opener matches anywhere, so those come last."""
    implied = [*_implied(format)]
    calls = [*((call, None) for call in format.call), *implied]
    bare = [marker for call, slip in implied if slip == "bare_call" for marker in call.open]
    return [CallForm(format, call, slip, bare) for call, slip in sorted(calls, key=lambda pair: pair[0].unmarked)]


def _implied(format: Format) -> Iterator[tuple[CallSyntax, RepairKind]]:
    if not format.call:
        return
    first = format.call[0]
    tag = lead(first.open[0])
    is_tag = tag.startswith("<") and tag.endswith(">") and not format.channels
    # Models fall back on the JSON object that most others write.
    if is_tag and all(call.named for call in format.call):
        yield CallSyntax((tag,), first.close), "json_body"
    if format.group and not any(call.unmarked for call in format.call):
        yield CallSyntax(("",)), "json_body"
    if is_tag and not format.group and not any(call.bare for call in format.call):
        rest = first.open[0].strip().removeprefix(tag)
        if first.body in ("python", "bare_keys") or (first.body == "tagged" and rest == "{name}"):
            yield replace(first, open=(rest,), bare=True), "bare_call"  # without the tag it is still no prose


class CallForm:
    """One way in which a call is written. `slip` is the repair that it counts as, if the format does not list it."""

    def __init__(self, format: Format, call: CallSyntax, slip: RepairKind | None, bare_openers: list[str]) -> None:
        self.call, self.slip = call, slip
        self.tags = call.body in ("tagged", "elements")
        # In a channel format the closer ends the turn, and backends withhold it.
        self.expects_closer = bool(call.close) and not slip and not format.channels
        argument, group = format.argument or ABSENT, format.any_group or ABSENT
        openers = [marker for other in format.call for marker in other.open]
        next_call: list[str | Pattern] = [
            marker for marker in (*group.open, *openers, *bare_openers, format.message_start) if lead(marker)
        ]
        if self.tags:  # nothing in a value is escaped, so it takes a whole header to show that the next call begins
            headers = [*filter(lead, openers)]
            next_call = [
                in_sequence(group.open, [*headers, "{"]),
                in_sequence(headers, [*argument.open, *call.close, *headers, "{"]),
                *filter(None, [format.message_start]),
            ]
        self.close = Next(close=call.close)
        self.after_value = Next(argument=argument.open, close=call.close, group=group.close, next=next_call, end=[END])
        self.stray = Next(value=argument.close, other=_ANY_CLOSER)

        self._compile_header(format, call)
        self._compile_values(format, call)
        self.notation = PYTHON if call.body == "python" else JSON
        if call.body == "bare_keys" and format.strings:
            self.notation = bare_key_notation(format.strings.quote, call.close, tuple(MarkerDetector(format).pieces))
        # The keys of a call written as one object. No name key means that the name is itself the key.
        sample = json.loads(fill(call.object or DEFAULT_OBJECT, name="\\u0000", arguments="{}", index=0, ordinal=1))
        self.name_key = next((key for key, value in sample.items() if value == "\0"), None)
        self.argument_keys = {key for key, value in sample.items() if value == {}} | {"arguments", "parameters"}
        self.other_keys = {*sample, "id", "type", "index"} - self.argument_keys - {self.name_key}

    def _compile_header(self, format: Format, call: CallSyntax) -> None:
        brackets: list[str | Pattern] = ["{"]
        if not call.named:
            brackets += ["[", *([PYTHON_CALL] if call.body == "python" else [])]
        elif call.body == "bare_keys":
            brackets.append("(")
        fences = ["```"] if call.body not in ("python", "bare_keys") else []
        arguments = format.argument.open if self.tags and format.argument else ()
        self.body = Next(argument=arguments, close=call.close if call.named else (), bracket=brackets, fence=fences)

        # What an irregular header may be made of.
        spellings = [*call.open, *(format.group or ABSENT).open]
        if format.channels:
            spellings += [format.message_start, *(marker for pair in format.reasoning for marker in pair.open)]
        tokens = [token(text) for text in tokens_of(*spellings)]
        if {"index", "ordinal"} & {*HOLE.findall("".join(spellings))}:
            tokens.append(Pattern(r"[0-9]{1,9}+(?!\w)"))
        self.header_token = Next(token=tokens)
        self.first_token = first_token(call.open[0]) if format.section else ""
        self.header_word = Next(word=[Pattern(NAME + "+")])
        self.ends_in_name = call.open[0].rstrip().endswith("{name}")

    def _compile_values(self, format: Format, call: CallSyntax) -> None:
        argument, group = format.argument or ABSENT, format.any_group or ABSENT
        self.padded = bool(format.argument and format.argument.padded)
        self.closer_begins_line = bool(argument.close) and argument.close[0].startswith("\n")
        self.cdata = bool(format.argument and format.argument.cdata)
        self.one_line = not any("\n" in marker for marker in argument.open[:1] + argument.close[:1])
        pieces = [*map(exactly, MarkerDetector(format).pieces)]
        self.in_value = Markers(
            value=argument.close, argument=argument.open, close=call.close, group=group.close, marker=pieces
        )
        self.after_early_close = Markers(
            value=argument.close, other=[*argument.open, *filter(lead, (*group.open, *call.open, format.message_start))]
        )
        self.value_close = Next(value=argument.close)
        self.in_cdata = Markers(value=["]]>" + marker for marker in argument.close])
        self.child = Next(argument=argument.open)
        self.in_leaf = Markers(value=argument.close, marker=pieces)
        # Spellings that stop short of another, and so leave the value without an opener of its own.
        short = [one for one in argument.open[1:] if any(_extends(other, one) for other in argument.open)]
        self.short_opener = tuple(HOLE.split(one.strip())[-1] for one in short)
        self.keyless = Next(keyless=_without_key_opener(argument.open) if call.body == "tagged" else ())


def _extends(spelling: str, beginning: str) -> bool:
    return spelling.strip() != beginning.strip() and spelling.startswith(beginning.strip())


def _without_key_opener(spellings: tuple[str, ...]) -> list[Pattern]:
    """An argument's opener in which what comes before the key is lost, in part or whole, or is another tag."""
    patterns = []
    for spelling in spellings:
        head, _, tail = spelling.strip().partition("{key}")
        if tail.strip() and (head.endswith(">") or spellings[0].strip().startswith(head)):
            remains = r"(?:<[^<>\n]{1,64}+>)?+" if head.endswith(">") else loosely(head)
            rest = in_sequence([tail]).source
            patterns.append(Pattern(rf"{remains}{SPACE}(?P<key>[\w$@.-]{{1,256}}+){SPACE}{rest}"))
    return patterns
