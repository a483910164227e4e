"""A format's markers, grouped by the place in a turn where they count. Requests share one compiled copy."""

import functools
import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix

from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import ABSENT, HOLE, CallSyntax, Format, fill, lead
from toolcall_proxy.parsing.lexer.call_forms import MarkerDetector, forms_of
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
    source_of,
    split_tokens,
    token,
    tokens_of,
    with_any_bars,
)

CODE_DELIMITERS = Pattern("`{1,64}+", "`"), Pattern("~{3,64}+", "~~~")
BLANK_LINE = Pattern(r"\n(?=[ \t\r]{0,100}+\n)", "\n")
_LINE_START = Pattern(r"\n(?=[\w$@-])", "\n")

Leads = dict[str, list[Pattern]]


@functools.lru_cache(maxsize=256)
def syntax_of(format: Format, *, calls: bool) -> "Syntax":
    return Syntax(format, calls)


class Syntax:
    def __init__(self, format: Format, calls: bool) -> None:
        self.format = format
        self.forms = {f"form{index}": form for index, form in enumerate(forms_of(format))}
        self.detector = MarkerDetector(format)
        spellings = [*format.markers(), *(call.object for call in format.call), "name type function id json"]
        self.words = frozenset(re.findall(r"\w+", " ".join(spellings)))  # These may stand in a call's header.
        self._reasoning_openers = [marker for pair in format.reasoning for marker in pair.open]
        self._reasoning_closers = [marker for pair in format.reasoning for marker in pair.close]
        group = format.any_group or ABSENT
        self._outer_openers = group.open or [marker for call in format.call if not call.bare for marker in call.open]
        self._ungrouped = [form.call for form in self.forms.values() if form.slip != "json_body"]
        # The forms whose closer can prove that they were a call, even if the opener is missing.
        forms = () if format.group or not calls else self.forms.values()
        self._closed = [form.call for form in forms if form.expects_closer and not form.call.bare]
        leads, weak_leads = (self._leads(), self._weak_leads()) if calls else ({}, {})
        self._compile_reasoning(leads, weak_leads)
        self._compile_answer(leads, weak_leads)
        self._compile_messages()
        self._compile_calls()

    def _leads(self) -> Leads:
        """The beginnings of the format's own openers, by the kinds that `state.CALL_KINDS` describes."""
        marked = [marker for call in self._ungrouped for marker in call.open]
        if self.format.channels:  # Every header begins alike, so none is surely a call's.
            inner = [marker[marker.rindex("<") :] for marker in self._outer_openers if marker.count("<") > 1]
            return {"bare": _leads([*self._outer_openers, *marked, *(inner if self.format.group else ())])}
        return {"call": _leads(self._outer_openers), "bare": _leads(marked)}

    def _weak_leads(self) -> Leads:
        """The other places where a call may begin. Any of the format's markers takes precedence over these."""
        unmarked = [call for call in self._ungrouped if call.bare and call.unmarked and not _begins_with_name(call)]
        unopened = [call for call in self._closed if not unmarked and not _body_begins_with_name(call)]
        foreign = [with_any_bars(tag) for tag in families().tags if tag[0] != "<"]
        tag = _tag_start([*self._outer_openers, *(marker for call in self._ungrouped for marker in call.open)])
        return {"guess": [tag, *foreign, *_brackets(unopened)], "bracket": _brackets(unmarked)}

    def _compile_reasoning(self, leads: Leads, weak_leads: Leads) -> None:
        format, content, thought = self.format, self.format.content or ABSENT, self._reasoning_closers
        pairs = {f"pair{index}": pair for index, pair in enumerate(format.reasoning)}
        self.reasoning_open = Next(
            **{kind: pair.open for kind, pair in pairs.items()},
            stray=thought,
            half=[half for pair in format.reasoning for half in _partial_openers(pair.open[0], format)],
        )
        # A block that the model opened ends with its own closer. One that the prompt opened ends with any closer.
        closers = {kind: pair.close for kind, pair in pairs.items()} | {"any": thought}
        answer = {} if format.channels else {"answer": content.open, "answered": content.close}
        self.in_reasoning = {
            kind: Markers(close=[*close, *self._starts], **leads, **answer, **weak_leads)
            for kind, close in closers.items()
        }
        self.any_reasoning_close = Markers(close=thought)
        self.reasoning_close = Next(close=[one for one in thought if one not in content.open])
        self.after_draft = Next(close=[*thought, *self._starts], **leads, **weak_leads, end=[END])
        self.reopened = re.compile(
            rf"(?:{_any_of(map(fill, thought))})\s*(?:{_any_of(map(lead, self._outer_openers))})"
        )

    def _compile_answer(self, leads: Leads, weak_leads: Leads) -> None:
        format, content = self.format, self.format.content or ABSENT
        self.content_open = Next(open=content.open)
        self.content_close = Next(close=content.close)
        # A call may begin with the tool's name, either by the format's own rule or because its opener is missing.
        self.opens_with_name = bool(leads) and any(_begins_with_name(call) for call in self._ungrouped)
        unopened = any(map(_body_begins_with_name, self._closed))
        self.may_begin_with_name = self.opens_with_name or unopened
        kinds: dict[str, Iterable[str | Pattern]] = {
            **leads,
            "code": CODE_DELIMITERS if leads else (),
            "start": self._starts,
            "over" if format.channels else "close": content.close,
            **weak_leads,
            "line": [_LINE_START] if unopened else (),
        }
        self.in_answer = Markers(**kinds)
        self.in_span = Markers(**kinds, paragraph=[BLANK_LINE])
        ends: list[str | Pattern] = [END, *content.close, *format.end]
        brackets = weak_leads.get("bracket", ())
        self.after_content = Next(line=ends, **leads, bracket=brackets, text=[Pattern(r"[\s\S]")])
        self.after_call = Next(over=[*ends, *self._starts], **leads, **weak_leads)

    def _compile_messages(self) -> None:
        format, content, hidden = self.format, self.format.content or ABSENT, self.format.hidden or ABSENT
        named = [marker for call in format.call if call.bare and format.channels for marker in call.open]
        self.header = Next(
            end=[END],
            start=self._starts,
            reasoning=self._reasoning_openers,
            # A header that is a plain word needs its newline, or it would match the start of a tool's name.
            content=[exactly(one) if one.endswith("\n") and one[:-1].isalnum() else one for one in content.open],
            call=self._outer_openers,
            hidden=hidden.open,
            named=named,
            close=[*self._reasoning_closers, *content.close],
            unknown=_any_kind(self._reasoning_openers[0], content.open[0])
            if self._reasoning_openers and content.open
            else (),
            garbled=_leads([*self._outer_openers, *self._reasoning_openers, *content.open]),
        )
        # An irregular header consists of the tokens of regular ones. A word such as `final` gives its kind.
        spellings = (
            [*self._reasoning_openers, *content.open, *self._starts, *format.call[0].open[:1]] if format.call else []
        )
        self.header_token = Next(token=map(token, tokens_of(*spellings)))
        self.header_kinds = _kind_words(self._reasoning_openers, content.open)
        self.header_end = "".join(split_tokens(content.open[0])[-1:]) if content.open else ""
        self.in_hidden = Markers(close=[*hidden.close, *self._starts])
        self.in_garbled = Markers(close=self._starts)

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
        self.call_lead = Next(call=marked)
        self.any_opener = NextInCall(
            open=[*group.open, *(one for call in format.call for one in call.open if lead(one))]
        )
        heads = (head for call in format.call for one in call.open for head in (HOLE.split(one)[0], lead(one)))
        self.call_tag = NextInCall(open=[head for head in heads if head.strip().endswith((">", "]"))])
        self.call_close = NextInCall(close=[marker for call in format.call for marker in call.close])
        self.any_group_open = Next(open=[one for marker in group.open[:1] for one in _garbled_group(marker)])
        outermost = [*group.open[:1], *(call.open[0] for call in self._closed)]
        self.opener_ending = Next(ending=[one for marker in outermost for one in endings(marker)])
        self.any_group_close = NextInCall(close=[*group.close, *map(_with_any_name, group.close[:1])])
        self.in_section = CallMarkers(
            close=group.close, call=marked, other=[*_leads(group.open), *self._reasoning_closers]
        )
        # How far before the fault in a malformed call the next call may begin. A JSON string that lacks its
        # closing quote ends at the next call's first quote, just past that call's opener.
        self.look_back = max(
            (len(marker) + 8 for call in format.call if call.body == "json" for marker in call.open), default=0
        )

    @property
    def _starts(self) -> list[str]:
        return [self.format.message_start] if self.format.channels else []


def _leads(markers: Iterable[str]) -> list[Pattern]:
    return [with_any_bars(text) for text in dict.fromkeys(map(lead, markers)) if text]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(re.escape(text.strip()) for text in texts if text.strip()) or "(?!)"


def _begins_with_name(call: CallSyntax) -> bool:
    unbracketed = call.unmarked and call.body == "python" and not call.list.startswith("[")
    return call.bare and (unbracketed or call.open[0].startswith("{name}"))


def _body_begins_with_name(call: CallSyntax) -> bool:
    return call.named or (call.body == "python" and not call.list.startswith("["))


def _brackets(calls: list[CallSyntax]) -> list[Pattern]:
    """A call with no opener is noticed by its first bracket."""
    return [exactly("[" if call.list.startswith("[") else "{") for call in calls]


def _tag_start(openers: list[str]) -> Pattern:
    """The `<` of any opening tag. The group `similar` is set if the tag shares four letters with an opener."""
    words = {word for opener in openers for word in re.findall(r"[^\W_]+", lead(opener))}
    parts = {word[at : at + 4] for word in words for at in range(len(word) - 3)}
    return Pattern(rf"<(?=[^\s<>/])(?P<similar>(?=[^\s<>]{{0,32}}?(?:{_any_of(sorted(parts))})))?+", "<")


def _garbled_group(opener: str) -> list[Pattern]:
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
    """For each header, the first word that headers of the other kind lack, and the kind that it stands for."""
    kinds = {}
    for kind, own, others in (("reasoning", reasoning, content), ("content", content, reasoning)):
        for opener in own:
            words = (word for word in split_tokens(opener) if word.isalnum() and word not in tokens_of(*others))
            kinds[next(words, "")] = kind
    return kinds


def _partial_openers(opener: str, format: Format) -> list[Pattern]:
    """The beginnings and ends of a reasoning opener that hold one of its words, and that begin no other marker."""
    text = opener.strip()
    if HOLE.search(text) or text[0].isalnum():  # Half of a phrase is ordinary text.
        return []
    cuts = {found.end() for found in re.finditer(r"\w+|>", text)} | {
        found.start() for found in re.finditer(r"\w+", text)
    }
    others = [marker.strip() for marker in format.markers() if marker not in format.end and marker != opener]
    halves = {half for cut in cuts for half in (text[:cut], text[cut:]) if half != text and re.search(r"\w", half)}
    halves -= {half for half in halves for other in others if other.startswith(half)}
    ends = {half: r"(?=\n)" if half.isalnum() else r"(?![\w>])" if half[-1].isalnum() else "" for half in halves}
    return [Pattern(re.escape(half) + ends[half]) for half in sorted(halves, key=lambda half: (-len(half), half))]


def _any_kind(*openers: str) -> list[Pattern]:
    """The header that the openers share, with any word for the kind of message."""
    texts = [fill(opener).strip() for opener in openers]
    head = re.sub(r"[^\W_]+$", "", commonprefix(texts))  # noqa: RUF071
    tail = re.sub(r"^[^\W_]+", "", commonprefix([text[::-1] for text in texts])[::-1])  # noqa: RUF071
    if not (head and tail):
        return []
    return [Pattern(rf"{re.escape(head)}[^\n<>]{{1,64}}?{SPACE}{re.escape(tail)}")]


# MERGED parsing.families: The built-in formats, looked up by the tag that their calls begin with. A model may slip into any of them.


_EVIDENCE = ("fixtures", "template", "example")


class Families:
    def __init__(self) -> None:
        # Where two formats read one text differently, the one that was checked against real output wins.
        formats = sorted(Catalogue().tool_formats, key=lambda format: _EVIDENCE.index(format.checked))
        self._formats = [(format, _tags(format)) for format in formats]
        self.tags = sorted({tag for _, tags in self._formats for tag in tags}, key=lambda tag: (-len(tag), tag))
        self.opener = Next(**{f"tag{index}": [with_any_bars(tag)] for index, tag in enumerate(self.tags)})

    def beginning_with(self, opener: Hit) -> list[Format]:
        tag = self.tags[int(str(opener.lastgroup).removeprefix("tag"))]
        return [format for format, tags in self._formats if tag.startswith(tags)]


families = functools.cache(Families)


def _tags(format: Format) -> tuple[str, ...]:
    """Openers that are ordinary words or brackets are left out, since other text begins with them too."""
    openers = (marker for pair in (format.group or ABSENT, *format.call) for marker in pair.open)
    return tuple(tag for tag in map(lead, openers) if tag.startswith(("<", "[", "]")))
