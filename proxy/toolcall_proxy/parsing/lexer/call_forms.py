"""The forms in which a call may be written, each with the sets of markers that its readers wait for.

A format lists one or more forms. A few more are derived from those, for the mistakes that models commonly make.
"""

import json
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from toolcall_proxy.core.events import RepairKind
from toolcall_proxy.formats.definition import ABSENT, DEFAULT_OBJECT, HOLE, CallSyntax, Format, Pair, fill, lead
from toolcall_proxy.parsing.arguments.literals import BARE_KEY, JSON, PYTHON, PYTHON_CALL, bare_key_notation
from toolcall_proxy.parsing.lexer.patterns import (
    ANY_CLOSING_TAG,
    END,
    SPACE,
    CallMarkers,
    Hit,
    Markers,
    Next,
    NextInCall,
    Pattern,
    endings,
    escape_any_bars,
    exactly,
    in_sequence,
    loosely,
    marker_pieces,
    source_of,
    split_tokens,
    token,
    tokens_of,
    with_any_bars,
)

_ANY_CLOSER = [Pattern(r"[}\])]"), ANY_CLOSING_TAG]
STRAY_CLOSER = Next(other=_ANY_CLOSER)


class CallForm:
    """One way in which a call is written.

    `repair` is the repair that the form counts as, or None if the format lists the form. In the sets of markers, the
    kind `argument` is a value's opener, `value` is a value's closer, `close` is the call's closer, and `group` is the
    closer of the section or wrapper.
    """

    def __init__(self, format: Format, call: CallSyntax, repair: RepairKind | None, bare_openers: list[str]) -> None:
        self.call, self.repair = call, repair
        self.has_tags = call.has_tags
        quotes_all_types = call.body == "bare_keys" and format.strings and not format.strings.typed
        self.untyped = bool(self.has_tags or quotes_all_types)  # The tool's schema gives the values their types.
        # In a channel format the closer ends the turn, and backends withhold it.
        self.expects_closer = bool(call.close) and not repair and not format.channels
        # Nothing marks such JSON as a call, so it is one only if no prose follows it on its line.
        self.is_bare_json = call.bare and call.unmarked and call.body == "json"
        self.after_bare_json = Markers(end=[_rest_of_json_line(format)])
        argument, group = format.argument or ABSENT, format.any_group or ABSENT
        openers = [marker for other in format.call for marker in other.open]
        next_call: list[str | Pattern] = [
            marker for marker in (*group.open, *openers, *bare_openers, format.message_start) if lead(marker)
        ]
        if self.has_tags:  # Values are not escaped, so only a complete header shows that the next call begins.
            headers = [*filter(lead, openers)]
            next_call = [
                in_sequence(group.open, [*headers, "{"]),
                in_sequence(headers, [*argument.open, *call.close, *headers, "{"]),
                *filter(None, [format.message_start]),
            ]
        self.close = NextInCall(close=call.close)
        self.after_value = NextInCall(
            argument=argument.open, close=call.close, group=group.close, next_call=next_call, end=[END]
        )
        self.after_call = NextInCall(next_call=next_call, end=[END])
        message_close = format.content.close if format.channels and format.content else ()
        self.any_closer = NextInCall(close=call.close, group=[*group.close, *message_close], value=argument.close)
        self.stray = NextInCall(value=argument.close, other=_ANY_CLOSER)

        self._compile_header(format, call)
        self._compile_values(format, call)
        self.notation = PYTHON if call.body == "python" else JSON
        if call.body == "bare_keys" and format.strings:
            self.notation = bare_key_notation(format.strings.quote, call.close)
            self.punctuation = _bare_key_punctuation(format.strings.quote)
        # These are the keys of a call that is written as one JSON object. If `name_key` is None, the tool's name is
        # itself the key of the arguments.
        sample = json.loads(fill(call.object or DEFAULT_OBJECT, name="\\u0000", arguments="{}", index=0, ordinal=1))
        self.name_key = next((key for key, value in sample.items() if value == "\0"), None)
        self.argument_keys = {key for key, value in sample.items() if value == {}} | {"arguments", "parameters"}
        self.other_keys = {*sample, "id", "type", "index"} - self.argument_keys - {self.name_key}

    def stops_short(self, opener: Hit) -> bool:
        """Whether an argument's opener is only the beginning of the usual spelling, so that the value has no opener."""
        return bool(self._short_opener) and opener[0].rstrip().endswith(self._short_opener)

    def _compile_header(self, format: Format, call: CallSyntax) -> None:
        brackets: list[str | Pattern] = ["{"]
        if not call.named:
            brackets += ["[", *([PYTHON_CALL] if call.body == "python" else [])]
        elif call.body == "bare_keys":
            brackets.append("(")
        fences = ["```"] if call.body not in ("python", "bare_keys") else []
        arguments = format.argument.open if self.has_tags and format.argument else ()
        # These markers can begin the body. The call's closer begins an empty body.
        self.body = NextInCall(
            argument=arguments, close=call.close if call.named else (), bracket=brackets, fence=fences
        )

        # An irregular header may be made of these tokens.
        spellings = [*call.open, *(format.group or ABSENT).open]
        if format.channels:
            spellings += [format.message_start, *(marker for pair in format.reasoning for marker in pair.open)]
            spellings += (format.content or ABSENT).open
        tokens = [token(text) for text in tokens_of(*spellings)]
        if {"index", "ordinal"} & {*HOLE.findall("".join(spellings))}:
            tokens.append(Pattern(r"[0-9]{1,9}+(?!\w)"))
        self.header_token = Next(token=tokens)
        self.header_words = [word for word in re.findall(r"\w+", " ".join(tokens_of(*call.open))) if len(word) > 3]
        self.first_token = "".join(split_tokens(call.open[0])[:1]) if format.section else ""
        # A garbled opener is any tag, the format's own tag without its `>`, the beginning of any other tag, or the
        # ending of the format's own tag.
        unclosed = [with_any_bars(tag[:-1]) for tag in tokens_of(*call.open) if re.fullmatch("<.+>", tag)]
        complete, beginning = Pattern(r"""<[^\s<>/="'{]{1,64}+>"""), Pattern(r"""<[^\s<>/=:"'{]{1,64}+""")
        self.garbled_tag = Next(tag=[complete, *unclosed, beginning, *endings(call.open[0])])
        self.ends_in_name = call.open[0].rstrip().endswith("{name}")

    def _compile_values(self, format: Format, call: CallSyntax) -> None:
        argument, group = format.argument or ABSENT, format.any_group or ABSENT
        self.padded = bool(format.argument and format.argument.padded)
        self.closer_begins_line = bool(argument.close) and argument.close[0].startswith("\n")
        self.cdata = bool(format.argument and format.argument.cdata)
        self.one_line = not any("\n" in marker for marker in argument.open[:1] + argument.close[:1])
        pieces = [*map(with_any_bars, marker_pieces(format))]
        quote = format.strings.quote if call.body == "bare_keys" and format.strings else ""
        value_close: list[str | Pattern] = [exactly(quote)] if quote else [*argument.close]
        self.in_value = CallMarkers(
            value=value_close, argument=argument.open, close=call.close, group=group.close, marker_piece=pieces
        )
        # A call's markers may have the same shape as an element's tags, so they come first in this set.
        headers = [marker for other in format.call for marker in other.open if lead(marker)]
        own_tags = () if format.group else map(lead, headers)
        self.any_marker = CallMarkers(
            close=call.close,
            group=group.close,
            group_open=group.open,
            header=headers,
            value=value_close,
            argument=argument.open,
            value_tag=opening_tags(argument.close),
            call_tag=[*opening_tags(call.close), *(with_any_bars(tag) for tag in own_tags if tag.endswith(">"))],
        )
        self.value_close = NextInCall(value=argument.close)
        self.in_cdata = Markers(value=["]]>" + marker for marker in argument.close])
        self.child = NextInCall(argument=argument.open)
        self.argument_lead = Next(lead=[with_any_bars(lead(marker)) for marker in argument.open])
        # A spelling that is only the beginning of another spelling leaves the value without an opener of its own.
        short = [
            spelling for spelling in argument.open[1:] if any(_extends(other, spelling) for other in argument.open)
        ]
        self._short_opener = tuple(HOLE.split(spelling.strip())[-1] for spelling in short)
        damaged = [*_without_key_opener(argument.open), *_without_a_bracket(argument.open)]
        if call.body == "elements":
            damaged = [_element_without_opener(argument)]
        self.damaged_argument = Next(damaged_argument=damaged if call.has_tags else ())


def forms_of(format: Format) -> list[CallForm]:
    """The forms in the order in which they are tried. A form with no opener matches anywhere, so it comes last."""
    tolerated = [*_tolerated_forms(format)]
    calls = [*((call, None) for call in format.call), *tolerated]
    bare = [marker for call, repair in tolerated if repair == "bare_call" for marker in call.open]
    return [CallForm(format, call, repair, bare) for call, repair in sorted(calls, key=lambda pair: pair[0].unmarked)]


def _tolerated_forms(format: Format) -> Iterator[tuple[CallSyntax, RepairKind]]:
    """The forms that the format does not list but that are read anyway, each with the repair that it counts as."""
    if not format.call:
        return
    first = format.call[0]
    tag = lead(first.open[0])
    is_tag = tag.startswith("<") and tag.endswith(">") and not format.channels
    # Models fall back on the JSON object that most other models write.
    if is_tag and all(call.named for call in format.call):
        yield CallSyntax((tag,), first.close), "json_body"
    if format.group and not any(call.unmarked for call in format.call):
        yield CallSyntax(("",)), "json_body"
    if is_tag and not format.group and not any(call.bare for call in format.call):
        rest = first.open[0].strip().removeprefix(tag)
        if first.body in ("python", "bare_keys") or (first.body == "tagged" and rest == "{name}"):
            # Even without its tag, such a call cannot be mistaken for prose.
            yield replace(first, open=(rest,), bare=True), "bare_call"


def _rest_of_json_line(format: Format) -> Pattern:
    """A pattern for separators and stray brackets, and then the line's end, further JSON, a closing tag or a marker."""
    markers = (source_of(marker) for marker in format.markers() if lead(marker))
    followers = "|".join([r"\n|(?![\s\S])|\{|\[(?![^\W\d])", ANY_CLOSING_TAG.source, *markers])
    return Pattern(rf"[ \t\r;,}}\])]{{0,1000}}+(?:{followers})")


def opening_tags(closers: Iterable[str]) -> list[Pattern]:
    """Patterns for any XML tag that one of these closers would end, whatever its attributes.

    Such a tag is not a marker, but inside a value it pairs with a closer.
    """
    names = (found[1] for closer in closers if (found := re.match(r"\s*</([^\s<>{:]+(?::\w+)?)", closer)))
    return [Pattern(rf"<{escape_any_bars(name)}(?![\w-])(?![^<>]{{0,200}}/>)", "<" + name) for name in names]


def _bare_key_punctuation(quote: str) -> Markers:
    """The tokens that can stand between two strings in bare-key notation.

    A word counts as a number, boolean or null only if the item ends after it.
    """
    ends_item = rf"(?={SPACE}[,}}\])]|[ \t\r\n]{SPACE}[\w$@.-]{{1,256}}+{SPACE}[:=])"
    any_quote = rf"""(?:{exactly(quote).source}|["'])"""
    return Next(
        comma=[","],
        open=[Pattern(r"[{\[(]")],
        close=[Pattern(r"[}\])]")],
        value=[Pattern(rf"(?:[tT]rue|[fF]alse|null|None|[-+.0-9][\w.+-]{{0,1000}}+){ends_item}")],
        member=[Pattern(rf"""{any_quote}(?P<key> *+[\w$@.-]{{1,256}}+ *+){any_quote}{SPACE}:"""), Pattern(BARE_KEY)],
        quote=[exactly(quote)],
    )


def _extends(spelling: str, beginning: str) -> bool:
    return spelling.strip() != beginning.strip() and spelling.startswith(beginning.strip())


def _without_key_opener(spellings: tuple[str, ...]) -> list[Pattern]:
    """Patterns for an argument's opener in which the part before the key is missing, incomplete or another tag."""
    patterns = []
    for spelling in spellings:
        head, _, tail = spelling.strip().partition("{key}")
        if tail.strip() and (head.endswith(">") or spellings[0].strip().startswith(head)):
            remains = r"(?:<[^<>\n]{1,64}+>)?+" if head.endswith(">") else loosely(head)
            rest = source_of(tail)
            patterns.append(Pattern(rf"{remains}{SPACE}(?P<key>[\w$@.-]{{1,256}}+){SPACE}{rest}"))
    return patterns


def _element_without_opener(argument: Pair) -> Pattern:
    """A pattern for an element whose key stands only in its closer. The group `text` is the element's value.

    Where the format writes a token before each tag, that token shows where the value begins. Without the token, the
    value must hold nothing that could be a part of a damaged opener.
    """
    before_tag = exactly(HOLE.split(argument.open[0].strip())[0].rpartition("<")[0]).source or "(*FAIL)"
    after_token = rf"{before_tag}(?!<)(?P<text>(?:(?!{before_tag})[\s\S]){{0,2000}}+)"
    plain = r"(?<!\s)(?P<text>\w[^<>\[\]]{0,2000}+)"
    return Pattern(f"(?:{after_token}|{plain}){in_sequence(argument.close).source}")


def _without_a_bracket(spellings: tuple[str, ...]) -> Iterator[Pattern]:
    """Patterns for an argument's opener that lacks one of its `>`."""
    for spelling in map(str.strip, spellings):
        for bracket in re.finditer(">", spelling):
            head, _, tail = (spelling[: bracket.start()] + spelling[bracket.end() :]).partition("{key}")
            source = rf"{source_of(head)}(?P<key>[\w$@.-]{{1,256}}+){source_of(tail)}"
            if bracket.end() == len(spelling):  # If a `>` comes soon, the opener has another fault.
                source += r"(?![^\n<>]{0,64}+>)" + ("" if tail else " ?+")
            yield Pattern(source)
