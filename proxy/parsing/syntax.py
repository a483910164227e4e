"""A format's markers, grouped by the place in a turn where they count. Compiled once, shared by requests."""

import functools
import re
from collections.abc import Iterable
from os.path import commonprefix

from proxy.formats.schema import ABSENT, HOLE, CallSyntax, Format, fill, lead
from proxy.parsing.doubt import MarkerDetector
from proxy.parsing.forms import forms_of
from proxy.parsing.markers import END, SPACE, Markers, Next, Pattern, exactly

FENCES = Pattern("`{3,64}+", "```"), Pattern("~{3,64}+", "~~~")


@functools.lru_cache(maxsize=256)
def syntax_of(format: Format, *, calls: bool) -> "Syntax":
    return Syntax(format, calls)


class Syntax:
    def __init__(self, format: Format, calls: bool) -> None:
        self.format = format
        self.forms = {f"form{index}": form for index, form in enumerate(forms_of(format))}
        self.detector = MarkerDetector(format)
        spellings = [*format.markers(), *(call.object for call in format.call), "name type function id json"]
        self.words = frozenset(re.findall(r"\w+", " ".join(spellings)))  # those that may stand in a call's header
        self._reasoning_openers = [marker for pair in format.reasoning for marker in pair.open]
        self._reasoning_closers = [marker for pair in format.reasoning for marker in pair.close]
        group = format.any_group or ABSENT
        self._outer_openers = group.open or [marker for call in format.call if not call.bare for marker in call.open]
        self._ungrouped = [form.call for form in self.forms.values() if form.slip != "json_body"]
        leads = self._call_leads() if calls else {}
        self._compile_reasoning(leads)
        self._compile_answer(leads)
        self._compile_calls()

    def _call_leads(self) -> dict[str, list[Pattern]]:
        """Where prose may turn into a call: surely meant as one, perhaps so, or at a bracket that begins a line."""
        marked = [marker for call in self._ungrouped for marker in call.open]
        if self.format.channels:  # every header begins alike, so none is surely a call's
            inner = [marker[marker.rindex("<") :] for marker in self._outer_openers if marker.count("<") > 1]
            return {"bare": _leads([*self._outer_openers, *marked, *(inner if self.format.group else ())])}
        return {"call": _leads(self._outer_openers), "bare": _leads(marked), "bracket": _brackets(self._ungrouped)}

    def _compile_reasoning(self, leads: dict[str, list[Pattern]]) -> None:
        format, content, thought = self.format, self.format.content or ABSENT, self._reasoning_closers
        pairs = {f"pair{index}": pair for index, pair in enumerate(format.reasoning)}
        self.reasoning_open = Next(
            **{kind: pair.open for kind, pair in pairs.items()},
            stray=thought,
            half=[half for pair in format.reasoning for half in _partial_openers(pair.open[0], format)],
        )
        # A block that the model opened ends with its own closer; one that the prompt opened, with any.
        closers = {kind: pair.close for kind, pair in pairs.items()} | {"any": thought}
        answer = {} if format.channels else {"answer": content.open, "answered": content.close}
        self.in_reasoning = {
            kind: Markers(close=[*close, *self._starts], **leads, **answer) for kind, close in closers.items()
        }
        self.any_reasoning_close = Markers(close=thought)
        self.reasoning_close = Next(close=[one for one in thought if one not in content.open])
        self.after_draft = Next(close=[*thought, *self._starts], **leads, end=[END])
        self.reopened = re.compile(rf"(?:{_any_of(map(fill, thought))})\s*(?:{_any_of(map(lead, self._outer_openers))})")

    def _compile_answer(self, leads: dict[str, list[Pattern]]) -> None:
        format, content, hidden = self.format, self.format.content or ABSENT, self.format.hidden or ABSENT
        closers = {"start": self._starts, "over" if format.channels else "close": content.close}
        self.content_open = Next(open=content.open)
        self.content_close = Next(close=content.close)
        self.in_answer = Markers(**leads, fence=FENCES if leads else (), **closers)
        self.in_block = Markers(fence=FENCES, **leads, **closers)
        self.after_content = Next(line=[END, *content.close, *format.end], **leads, text=[Pattern(r"[\s\S]")])
        # Calls that no marker announces are looked for where the answer begins with a tool's name.
        self.named_at_start = bool(leads) and any(_begins_with_name(call) for call in self._ungrouped)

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
        self.in_hidden = Markers(close=[*hidden.close, *self._starts])
        self.in_garbled = Markers(close=self._starts)

    def _compile_calls(self) -> None:
        format, group = self.format, self.format.any_group or ABSENT
        marked = _leads(marker for call in format.call for marker in call.open)
        self.group_open = Next(open=(format.group or ABSENT).open, sibling=group.open)
        self.group_close = Next(close=group.close)
        self.call_open = Next(**{kind: form.call.open for kind, form in self.forms.items()})
        self.ungrouped_call_open = Next(
            **{kind: form.call.open for kind, form in self.forms.items() if form.call.bare or not form.call.unmarked}
        )
        self.call_header = Next(call=[marker for call in format.call for marker in call.open if marker.strip()])
        self.call_lead = Next(call=marked)
        self.in_section = Markers(close=group.close, call=marked, other=[*_leads(group.open), *self._reasoning_closers])
        # How far before the fault in a malformed call the next call may begin. A JSON string that lacks its
        # closing quote ends at the next call's first quote, just past that call's opener.
        self.look_back = max(
            (len(marker) + 8 for call in format.call if call.body == "json" for marker in call.open), default=0
        )

    @property
    def _starts(self) -> list[str]:
        return [self.format.message_start] if self.format.channels else []


def _leads(markers: Iterable[str]) -> list[Pattern]:
    return [exactly(text) for text in dict.fromkeys(map(lead, markers)) if text]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(re.escape(text.strip()) for text in texts if text.strip()) or "(?!)"


def _begins_with_name(call: CallSyntax) -> bool:
    unbracketed = call.unmarked and call.body == "python" and not call.list.startswith("[")
    return call.bare and (unbracketed or call.open[0].startswith("{name}"))


def _brackets(calls: list[CallSyntax]) -> list[Pattern]:
    """A call with no opener is noticed by its first bracket."""
    unmarked = (call for call in calls if call.bare and call.unmarked and not _begins_with_name(call))
    return [exactly("[" if call.list.startswith("[") else "{") for call in unmarked]


def _partial_openers(opener: str, format: Format) -> list[Pattern]:
    """The beginnings and ends of an opener that hold a word of it, and that begin no other marker."""
    text = opener.strip()
    if HOLE.search(text) or text[0].isalnum():  # half a phrase is only words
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
    """The header that these two share, with any word for the kind of message."""
    texts = [fill(opener).strip() for opener in openers]
    head = re.sub(r"[^\W_]+$", "", commonprefix(texts))  # noqa: RUF071
    tail = re.sub(r"^[^\W_]+", "", commonprefix([text[::-1] for text in texts])[::-1])  # noqa: RUF071
    if not (head and tail):
        return []
    return [Pattern(rf"{re.escape(head)}[^\n<>]{{1,64}}?{SPACE}{re.escape(tail)}")]
