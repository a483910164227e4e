"""Compiles a format into sets of markers, one for each place in a turn. All requests share one compiled copy."""

import functools
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from os.path import commonprefix

from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import ABSENT, HOLE, CallSyntax, Format, fill, lead
from toolcall_proxy.parsing.lexer.call_forms import forms_of, opening_tags
from toolcall_proxy.parsing.lexer.patterns import (
    ANY_CLOSING_TAG,
    ANY_TAG,
    END,
    SPACE,
    CallMarkers,
    Hit,
    Markers,
    Next,
    NextInCall,
    Pattern,
    endings,
    exactly,
    in_sequence,
    source_of,
    split_tokens,
    token,
    tokens_of,
    with_any_bars,
    with_holes_and_any_bars,
)

CODE_DELIMITERS = Pattern("`{1,64}+", "`"), Pattern("~{3,64}+", "~~~")
BLANK_LINE = Pattern(r"\n(?=[ \t\r]{0,100}+\n)", "\n")
ANY_REASONING = "any_pair"  # The key in `in_reasoning` for a block that any reasoning closer ends.
_LINE_START = Pattern(r"\n(?=[\w$@-])", "\n")


class CallLead(StrEnum):
    """The kinds of marker at which prose may turn into a call. Each value is also the name of a regex group."""

    OPENER = "call_opener"  # The format's outermost opener, which is certainly meant to begin a call.
    BARE_OPENER = "bare_opener"  # An opener without its wrapper, so the name must be that of an offered tool.
    BRACKET = "leading_bracket"  # The first bracket of a call that has no opener, at the start of a line.
    # A tag or bracket that starts a line, or a tag that resembles the opener. Only error recovery finds a call there.
    SUSPECTED = "suspected_opener"


_CALL_LEADS: dict[str | None, CallLead] = {call_lead.value: call_lead for call_lead in CallLead}

Leads = dict[str, list[Pattern]]  # The patterns for each CallLead.


class CompiledFormat:
    """The sets of markers that the readers wait for in one format.

    A set named `in_...` is searched for in running text, with `Scanner.until`. The other sets are matched at the
    current position, with `Scanner.peek` or `Scanner.accept`. A group is a section or a wrapper around calls.
    """

    def __init__(self, format: Format, calls: bool) -> None:
        self.format = format
        self.forms = {f"form{index}": form for index, form in enumerate(forms_of(format))}
        spellings = [*format.markers(), *(call.object for call in format.call), "name type function id json"]
        # These words may stand in a call's header.
        self.header_words = frozenset(re.findall(r"\w+", " ".join(spellings)))
        self._reasoning_openers = [marker for pair in format.reasoning for marker in pair.open]
        self._reasoning_closers = [marker for pair in format.reasoning for marker in pair.close]
        group = format.any_group or ABSENT
        self._outer_openers = group.open or [marker for call in format.call if not call.bare for marker in call.open]
        self._ungrouped = [form.call for form in self.forms.values() if form.repair != "json_body"]
        # In these forms the closer can prove that the text was a call, even if the opener is missing.
        forms = () if format.group or not calls else self.forms.values()
        self._closable = [form.call for form in forms if form.expects_closer and not form.call.bare]
        leads, weak_leads = (self._leads(), self._weak_leads()) if calls else ({}, {})
        self._compile_remains()
        self._compile_reasoning(leads, weak_leads)
        self._compile_answer(leads, weak_leads)
        self._compile_messages()
        self._compile_calls()

    def _leads(self) -> Leads:
        """The beginnings of the format's own call openers."""
        marked = [marker for call in self._ungrouped for marker in call.open]
        if self.format.channels:  # All message headers begin alike, so no beginning is certainly that of a call.
            inner = [marker[marker.rindex("<") :] for marker in self._outer_openers if marker.count("<") > 1]
            openers = [*self._outer_openers, *marked, *(inner if self.format.group else ())]
            return {CallLead.BARE_OPENER: _leads(openers)}
        return {CallLead.OPENER: _leads(self._outer_openers), CallLead.BARE_OPENER: _leads(marked)}

    def _weak_leads(self) -> Leads:
        """The other places where a call may begin. Any of the format's markers takes precedence over these."""
        unmarked = [call for call in self._ungrouped if call.bare and call.unmarked and not _begins_with_name(call)]
        unopened = [call for call in self._closable if not unmarked and not _body_begins_with_name(call)]
        other_formats = [with_any_bars(tag) for tag in builtin_call_tags() if tag[0] != "<"]
        tag = _tag_start([*self._outer_openers, *(marker for call in self._ungrouped for marker in call.open)])
        brackets = [*_brackets(unmarked), *(exactly("[") for call in unmarked if call.body == "json")]
        return {CallLead.SUSPECTED: [tag, *other_formats, *_brackets(unopened)], CallLead.BRACKET: brackets}

    def _compile_remains(self) -> None:
        """Compiles the markers that may be left over from a call. Their kinds are `group`, `call` and `value`."""
        format, content = self.format, self.format.content or ABSENT
        pairs = {"group": [format.any_group or ABSENT], "call": format.call, "value": [format.argument or ABSENT]}
        openers = {kind: [marker for pair in pairs[kind] for marker in pair.open] for kind in pairs}
        # A closer such as `/>` or a code fence is ordinary text, and one that also ends a message closes something.
        closers = {kind: [marker for pair in pairs[kind] for marker in pair.close if _is_tag(marker)] for kind in pairs}
        closers = {kind: [marker for marker in closers[kind] if marker not in content.close] for kind in pairs}
        self._call_closers = [marker for kind in pairs for marker in closers[kind]]
        self.markup_open = CallMarkers(**{kind: _opener_starts(openers[kind], closers[kind]) for kind in pairs})
        self.markup_close = CallMarkers(**closers)
        outermost = "group" if format.group else "call"
        wrappers = [tag for marker in openers[outermost] for tag in (marker, lead(marker)) if "{name}" not in tag]
        empty = _empty_wrapper([*filter(_is_tag, wrappers)], self._call_closers, closers[outermost])
        self.remains = NextInCall(empty_wrapper=[empty], **closers)

    def _compile_reasoning(self, leads: Leads, weak_leads: Leads) -> None:
        format, content, reasoning_closers = self.format, self.format.content or ABSENT, self._reasoning_closers
        pairs = {f"pair{index}": pair for index, pair in enumerate(format.reasoning)}
        self.reasoning_open = Next(
            **{kind: pair.open for kind, pair in pairs.items()},
            unopened_closer=reasoning_closers,
            partial_opener=[part for pair in format.reasoning for part in _partial_openers(pair.open[0], format)],
        )
        # A block that the model opened ends with the closer of the same pair. A block that the prompt opened ends with
        # any closer.
        closers = {kind: pair.close for kind, pair in pairs.items()} | {ANY_REASONING: reasoning_closers}
        answer = {} if format.channels else {"answer_opener": content.open, "answer_closer": content.close}
        self.in_reasoning = {
            kind: Markers(close=[*close, *self._message_starts], **leads, **answer, **weak_leads)
            for kind, close in closers.items()
        }
        self.any_reasoning_close = Markers(close=reasoning_closers)
        self.reasoning_close = Next(close=[marker for marker in reasoning_closers if marker not in content.open])
        self.after_call_in_reasoning = Next(
            close=[*reasoning_closers, *self._message_starts], **leads, **weak_leads, end=[END]
        )
        self.closer_then_opener = re.compile(
            rf"(?:{_any_of(map(fill, reasoning_closers))})\s*(?:{_any_of(map(lead, self._outer_openers))})"
        )

    def _compile_answer(self, leads: Leads, weak_leads: Leads) -> None:
        format, content = self.format, self.format.content or ABSENT
        self.content_open = Next(open=content.open)
        self.content_close = Next(close=content.close)
        # A call may begin with the tool's name, either by the format's own rule or because its opener is missing.
        self.opens_with_name = bool(leads) and any(_begins_with_name(call) for call in self._ungrouped)
        unopened = any(map(_body_begins_with_name, self._closable))
        self.may_begin_with_name = self.opens_with_name or unopened
        closers = [with_holes_and_any_bars(marker) for marker in self._call_closers if leads]
        # Every `<` is searched for anyway, and a further start would slow the search in each delta.
        closers = [closer._replace(start="<") if closer.start.startswith("<") else closer for closer in closers]
        kinds: dict[str, Iterable[str | Pattern]] = {
            **leads,
            "code_delimiter": CODE_DELIMITERS if leads else (),
            "message_start": self._message_starts,
            "message_end" if format.channels else "answer_closer": content.close,
            "call_closer": closers,
            **weak_leads,
            "line_start": [_LINE_START] if unopened else (),
        }
        self.in_answer = Markers(**kinds)
        self.in_code_span = Markers(**kinds, blank_line=[BLANK_LINE])
        ends: list[str | Pattern] = [END, *content.close, *format.end]
        brackets = weak_leads.get(CallLead.BRACKET, ())
        self.after_content = Next(
            answer_end=ends, **leads, leading_bracket=brackets, call_closer=closers, text=[Pattern(r"[\s\S]")]
        )
        self.after_call = Next(message_end=[*ends, *self._message_starts], **leads, **weak_leads)

    def _compile_messages(self) -> None:
        """Compiles the message headers of a channel format."""
        format, content, hidden = self.format, self.format.content or ABSENT, self.format.hidden or ABSENT
        named = [marker for call in format.call if call.bare and format.channels for marker in call.open]
        self.message_header = Next(
            end=[END],
            message_start=self._message_starts,
            reasoning=self._reasoning_openers,
            # A header that is a plain word needs its newline, or it would match the start of a tool's name.
            content=[
                exactly(marker) if marker.endswith("\n") and marker[:-1].isalnum() else marker
                for marker in content.open
            ],
            call=self._outer_openers,
            hidden=hidden.open,
            named_recipient=named,
            close=[*self._reasoning_closers, *content.close],
            unknown_kind=_header_of_any_kind(self._reasoning_openers[0], content.open[0])
            if self._reasoning_openers and content.open
            else (),
            unreadable=_leads([*self._outer_openers, *self._reasoning_openers, *content.open]),
        )
        # An irregular header consists of the tokens of regular headers. A word such as `final` gives its kind.
        spellings = (
            [*self._reasoning_openers, *content.open, *self._message_starts, *format.call[0].open[:1]]
            if format.call
            else []
        )
        self.message_header_token = Next(token=map(token, tokens_of(*spellings)))
        self.message_kinds = _kind_words(self._reasoning_openers, content.open)
        self.message_header_end = "".join(split_tokens(content.open[0])[-1:]) if content.open else ""
        self.in_hidden = Markers(close=[*hidden.close, *self._message_starts])
        self.in_garbled = Markers(close=self._message_starts)

    def _compile_calls(self) -> None:
        format, group = self.format, self.format.any_group or ABSENT
        marked = _leads(marker for call in format.call for marker in call.open)
        self.group_open = NextInCall(open=(format.group or ABSENT).open, sibling=group.open)
        self.group_close = NextInCall(close=group.close)
        self.call_open = NextInCall(**{kind: form.call.open for kind, form in self.forms.items()})
        self.ungrouped_call_open = NextInCall(
            **{kind: form.call.open for kind, form in self.forms.items() if form.call.bare or not form.call.unmarked}
        )
        self.call_header = NextInCall(call=[marker for call in format.call for marker in call.open if marker.strip()])
        outermost_pair = format.group or (format.call[0] if format.call else ABSENT)
        self.empty_wrapper = re.compile(
            rf"(?:{_any_of(map(fill, outermost_pair.open))})?\s*(?:{_any_of(map(fill, outermost_pair.close))})"
        )
        self.call_beginning = Next(call=marked)
        self.any_opener = NextInCall(
            open=[*group.open, *(marker for call in format.call for marker in call.open if lead(marker))]
        )
        heads = (head for call in format.call for marker in call.open for head in (HOLE.split(marker)[0], lead(marker)))
        self.call_tag = NextInCall(open=[head for head in heads if head.strip().endswith((">", "]"))])
        self.call_close = NextInCall(close=[marker for call in format.call for marker in call.close])
        self.any_group_open = Next(open=[pattern for marker in group.open[:1] for pattern in _garbled_group(marker)])
        outermost = [*group.open[:1], *(call.open[0] for call in self._closable)]
        self.opener_ending = Next(ending=[ending for marker in outermost for ending in endings(marker)])
        self.any_group_close = NextInCall(close=[*group.close, *map(_with_any_name, group.close[:1])])
        self.in_section = CallMarkers(
            close=group.close, call=marked, other=[*_leads(group.open), *self._reasoning_closers]
        )
        # The next call may begin this many characters before the place where a malformed call broke. That is because a
        # JSON string without its closing quote ends at the next call's first quote, just past that call's opener.
        self.look_back = max(
            (len(marker) + 8 for call in format.call if call.body == "json" for marker in call.open), default=0
        )

    @property
    def _message_starts(self) -> list[str]:
        return [self.format.message_start] if self.format.channels else []


@functools.lru_cache(maxsize=256)
def compile_format(format: Format, *, calls: bool) -> CompiledFormat:
    """The shared compiled copy of a format. Without `calls`, as when no tool is offered, prose never opens a call."""
    return CompiledFormat(format, calls)


def call_lead_of(hit: Hit | None) -> CallLead | None:
    """The way in which a call may begin at this marker, or None if no call can begin there."""
    return _CALL_LEADS.get(hit.lastgroup) if hit else None


def call_tags(format: Format) -> tuple[str, ...]:
    """The tags that begin a call in this format.

    Openers that are ordinary words are left out, since other text begins that way too.
    """
    openers = (marker for pair in (format.group or ABSENT, *format.call) for marker in pair.open)
    return tuple(tag for tag in map(lead, openers) if tag.startswith(("<", "[", "]")))


@functools.cache
def builtin_call_tags() -> list[str]:
    """The tags that begin a call in any built-in format, longest first."""
    tags = {tag for format in Catalogue().tool_formats for tag in call_tags(format)}
    return sorted(tags, key=lambda tag: (-len(tag), tag))


def _leads(markers: Iterable[str]) -> list[Pattern]:
    return [with_any_bars(text) for text in dict.fromkeys(map(lead, markers)) if text]


def _is_tag(marker: str) -> bool:
    return lead(marker).startswith(("<", "[", "]"))


def _opener_starts(openers: list[str], closers: list[str]) -> list[Pattern]:
    """Patterns for any text that one of these closers may close: an opener up to its first hole, or an XML tag."""
    heads = (HOLE.split(marker)[0] for marker in openers)
    return [*(with_holes_and_any_bars(head) for head in heads if head.strip()), *opening_tags(closers)]


def _empty_wrapper(openers: list[str], any_closers: list[str], own_closers: list[str]) -> Pattern:
    """A pattern for a wrapper that holds nothing, or only a few closers."""
    opener, any_closer, own_closer = (in_sequence(markers).source for markers in (openers, any_closers, own_closers))
    return Pattern(f"{opener}(?:{SPACE}(?!{own_closer}){any_closer}){{0,4}}+{SPACE}{own_closer}")


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(re.escape(text.strip()) for text in texts if text.strip()) or "(?!)"


def _begins_with_name(call: CallSyntax) -> bool:
    unbracketed = call.unmarked and call.body == "python" and not call.list.startswith("[")
    return call.bare and (unbracketed or call.open[0].startswith("{name}"))


def _body_begins_with_name(call: CallSyntax) -> bool:
    return call.named or (call.body == "python" and not call.list.startswith("["))


def _brackets(calls: list[CallSyntax]) -> list[Pattern]:
    """Patterns for the first bracket of each call, which is how a call with no opener is noticed."""
    return [exactly("[" if call.list.startswith("[") else "{") for call in calls]


def _tag_start(openers: list[str]) -> Pattern:
    """A pattern for the `<` of any opening tag.

    The group `similar` is set if the tag shares four consecutive letters with an opener.
    """
    words = {word for opener in openers for word in re.findall(r"[^\W_]+", lead(opener))}
    parts = {word[at : at + 4] for word in words for at in range(len(word) - 3)}
    return Pattern(rf"<(?=[^\s<>/])(?P<similar>(?=[^\s<>]{{0,32}}?(?:{_any_of(sorted(parts))})))?+", "<")


def _garbled_group(opener: str) -> list[Pattern]:
    """Patterns for a group's opener that has another name, or that lacks its last character or its beginning."""
    return [_with_any_name(opener), with_any_bars(opener.strip()[:-1]), *endings(opener)]


def _with_any_name(marker: str) -> Pattern:
    """A section's marker with any name in place of its own. The name is a word between tags, or else the last tag."""
    marker = marker.strip()
    if between := re.search(r"(?<=>)\w+(?=<)", marker):
        return Pattern(source_of(f"{marker[: between.start()]}{{id}}{marker[between.end() :]}"))
    head, _, name = marker.rpartition("<")
    tag = ANY_CLOSING_TAG if name.startswith("/") else ANY_TAG
    return Pattern(source_of(head) + tag.source)


def _kind_words(reasoning: Sequence[str], content: Sequence[str]) -> dict[str, str]:
    """Maps the word that identifies each message header to the header's kind, "reasoning" or "content".

    That word is the first in the header which no header of the other kind has.
    """
    kinds = {}
    for kind, own, others in (("reasoning", reasoning, content), ("content", content, reasoning)):
        for opener in own:
            words = (word for word in split_tokens(opener) if word.isalnum() and word not in tokens_of(*others))
            kinds[next(words, "")] = kind
    return kinds


def _partial_openers(opener: str, format: Format) -> list[Pattern]:
    """Patterns for the beginnings and endings of a reasoning opener.

    A part counts only if it holds a letter or digit, and is not also the beginning of another marker.
    """
    text = opener.strip()
    if HOLE.search(text) or text[0].isalnum():  # A part of a phrase is ordinary text.
        return []
    cuts = {found.end() for found in re.finditer(r"\w+|>", text)} | {
        found.start() for found in re.finditer(r"\w+", text)
    }
    others = [marker.strip() for marker in format.markers() if marker not in format.end and marker != opener]
    parts = {part for cut in cuts for part in (text[:cut], text[cut:]) if part != text and re.search(r"\w", part)}
    parts -= {part for part in parts for other in others if other.startswith(part)}
    ends = {part: r"(?=\n)" if part.isalnum() else r"(?![\w>])" if part[-1].isalnum() else "" for part in parts}
    return [Pattern(re.escape(part) + ends[part]) for part in sorted(parts, key=lambda part: (-len(part), part))]


def _header_of_any_kind(*openers: str) -> list[Pattern]:
    """A pattern for the header that the openers share, with any word in the place that names the kind of message."""
    texts = [fill(opener).strip() for opener in openers]
    head = re.sub(r"[^\W_]+$", "", commonprefix(texts))  # noqa: RUF071
    tail = re.sub(r"^[^\W_]+", "", commonprefix([text[::-1] for text in texts])[::-1])  # noqa: RUF071
    if not (head and tail):
        return []
    return [Pattern(rf"{re.escape(head)}[^\n<>]{{1,64}}?{SPACE}{re.escape(tail)}")]
