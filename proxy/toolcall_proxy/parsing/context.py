"""The state that the readers share.

There is one ParseState for the turn, one CallContext for each place in the text where calls may begin, and one
ArgumentKeys for each call.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.formats.definition import fill
from toolcall_proxy.parsing.arguments.coercion import Shape, Shapes, UntypedValue
from toolcall_proxy.parsing.arguments.literals import AT_END, LINE_END, Malformed
from toolcall_proxy.parsing.emitter import Emitter, ParsedCall
from toolcall_proxy.parsing.lexer.call_forms import STRAY_CLOSER, CallForm
from toolcall_proxy.parsing.lexer.compiled_format import CallLead, CompiledFormat, call_lead_of
from toolcall_proxy.parsing.lexer.patterns import Hit, Markers
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner, Sink

_MAX_NAME = 256  # The greatest length of a tool's name or an argument's key.
_MAX_STRAYS = 8
_SEPARATORS = re.compile(r"[\s_.-]")
_WRAPPER = "arguments"
_WORD_AND_MORE = re.compile(r"([\w$@.-]++).")
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ValueEnd(NamedTuple):
    """Where and how an unescaped value ends."""

    position: int
    kind: Literal["closed", "closer_missing", "malformed", "runs_to_end"]


@dataclass(slots=True)
class ParseState:
    """The state of one turn's parse, which every reader receives."""

    scan: Scanner
    compiled: CompiledFormat
    tools: Mapping[str, Schema]
    shapes: Shapes
    emitter: Emitter
    respell_names: bool = False
    stop_at_malformed: bool = True
    # This state belongs to a lookahead, so what it reads as a call may turn out to be a part of the reasoning, or an
    # example.
    is_lookahead: bool = False
    # No call may open before this position, which lies inside text that only looked like a call.
    no_calls_before: int = 0
    # The text may be the rest of a malformed call, so no call is recovered at a suspected opener in it.
    after_malformed: bool = False
    in_other_format: bool = False  # `compiled` is not the model's own format, but another format that is being tried.
    # The cached results of `recovery.ambiguity` for each format. Lookaheads share them with the real parse.
    chosen_ends: defaultdict[CompiledFormat, dict[int, ValueEnd]] = field(default_factory=lambda: defaultdict(dict))
    # How many times `recovery.ambiguity` has run, counted separately for lookaheads (True) and the real parse.
    choices: Counter[bool] = field(default_factory=Counter)

    @property
    def value_ends(self) -> dict[int, ValueEnd]:
        """Where each unescaped value ends in the chosen reading, keyed by the position at which the value starts."""
        return self.chosen_ends[self.compiled]

    @property
    def accepts_calls(self) -> bool:
        """Whether a call may begin at the current position."""
        stopped = self.stop_at_malformed and self.emitter.malformed and not self.is_lookahead
        return self.scan.position >= self.no_calls_before and not stopped

    def lookahead(self) -> "ParseState":
        """Returns a copy whose events are not delivered, for reading text whose meaning depends on what follows."""
        emitter = Emitter()
        emitter.blank = self.emitter.indent is not None
        return replace(self, emitter=emitter, is_lookahead=True)

    def call_lead_at(self, hit: Hit) -> CallLead | None:
        """The way in which a call may begin at a marker that was found in prose, or None if no call may begin there."""
        lead = call_lead_of(hit)
        if not lead or not self.accepts_calls:
            return None
        is_opener = lead in (CallLead.OPENER, CallLead.BARE_OPENER)
        resembles_opener = lead is CallLead.SUSPECTED and hit["similar"] is not None
        if is_opener or resembles_opener or (indent := self.emitter.indent) == "":
            return lead
        # Four spaces make a code block. After an open bracket or a comma, the indent is that of JSON nested in data.
        is_indented = lead is CallLead.BRACKET and indent in (" ", "  ", "   ")
        return lead if is_indented and self.emitter.paragraph.last_visible not in ("[", "{", ",") else None

    def skip_repeats(self, closer: Markers) -> Reader[None]:
        """Skips any repetitions of a closer that has just been read."""
        while (yield from self.scan.accept(closer)):
            self.emitter.repair("repeated_closer")


@dataclass(slots=True)
class CallContext:
    """The state of the calls that begin at one marker, and the steps that begin and end each of those calls."""

    turn: ParseState
    scan: Scanner
    compiled: CompiledFormat
    emitter: Emitter
    bare: bool  # The current call has no wrapper, so its name must be that of an offered tool.
    opening: int  # The position of the first marker.
    begins_line: bool
    after_last_call: int  # A malformed call is given back as text from this position on.
    certainly_a_call: bool = False  # The text that broke was a call, even if it names no tool.
    branch: Shape | None = None  # The branches of the tool's union that the current call's constants select.
    damaged_bars: str | None = None  # The first damaged bar in any marker of these calls.
    arguments: "ArgumentKeys" = field(init=False)

    @classmethod
    def of(cls, turn: ParseState, *, bare: bool) -> "CallContext":
        """Begins a context, and the record of its first call, at the current position."""
        at = turn.scan.position
        turn.emitter.call = ParsedCall(turn.compiled.format, at)
        return cls(turn, turn.scan, turn.compiled, turn.emitter, bare, at, turn.emitter.indent is not None, at)

    def lookahead(self) -> "CallContext":
        return CallContext.of(self.turn.lookahead(), bare=self.bare)

    def name_in(self, hit: Hit, hole: str) -> str:
        """The tool name or key that a marker holds, with the format's HTML entities decoded."""
        name: str = hit[hole]
        return name.replace("&quot;", '"').replace("&amp;", "&") if self.compiled.format.escaped_names else name

    def offered(self, name: str) -> str | None:
        """The offered tool that a name stands for: the name itself, or the name without the template's decoration."""
        tools, decoration = self.turn.tools, self.compiled.format.decorated_name
        if name in tools:
            return name
        if not decoration:
            return None
        start, fixed = decoration.index("{name}"), len(fill(decoration))
        plain = name[start : start + (len(name) - fixed) // decoration.count("{name}")]
        return plain if plain in tools and fill(decoration, name=plain) == name else None

    def _respelled(self, name: str) -> str | None:
        """The only offered name that differs from `name` just in case, separators or a `functions.` prefix."""
        if not self.turn.respell_names or self.bare:
            return None
        plain = _normalised_name(name)
        alike = [offered for offered in self.turn.tools if _normalised_name(offered) == plain]
        return alike[0] if len(alike) == 1 else None

    def shape_of(self, name: str) -> Shape:
        return self.turn.shapes[self.offered(name) or self._respelled(name) or name]

    def start_call(self, name: str, body: int | None = None) -> None:
        """Checks the name, and emits the start of the call.

        `body` is the position where the arguments begin. It may be left out if the call's record already has it.
        """
        offered, call = self.offered(name), self.emitter.call
        if not name or len(name) > _MAX_NAME or (self.bare and not offered):
            raise Malformed
        call.name = offered or self._respelled(name) or name
        call.body = call.body if body is None else body
        call.respelled = call.name != name and not offered
        self.emitter.start_call(call.name)
        if call.name != name:
            self.emitter.repair("respelled_name" if call.respelled else "decorated_name")
        self.arguments = ArgumentKeys(self.emitter, call.name, self.turn.shapes[call.name], self.branch)

    def begin_header(self) -> None:
        """Begins the record of another call at the current position."""
        self.emitter.call = ParsedCall(self.compiled.format, self.scan.position)

    def end_call(self) -> None:
        self.arguments.close()
        self.after_last_call = self.scan.position
        self.emitter.end_call(self.after_last_call)

    def close_value(self, value: UntypedValue, *, owns_newline: bool, holds_markers: bool = False) -> None:
        """Writes the rest of an untyped value.

        A value that fits no expected type stays a string, unless it holds markers, which make the call malformed.
        """
        json, fit = value.close(owns_newline=owns_newline)
        if holds_markers and fit != "expected_type":
            raise Malformed
        if fit == "broken_json":
            self.emitter.call.arguments[-1].broken_json = True
            self.emitter.repair("broken_json")
        self.arguments.write(json)

    def close_call(self, form: CallForm) -> Reader[None]:
        """Ends a call whose values are complete. The call is malformed if other text follows the values."""
        scan, call, start = self.scan, self.emitter.call, self.scan.position
        hit = yield from scan.peek(form.after_value)
        if not hit and (strays := (yield from self.skip_strays(form))):
            self.emitter.repair("stray_closer")
            # The stray closer may belong to a value that lost its opener.
            if "value" in strays and self.arguments.shape.keys:
                start = start if call.body is None or call.format.call[0].has_tags else call.body
                self.emitter.ambiguous(start, start)
            hit = yield from scan.peek(form.after_value)
        kind = hit and hit.lastgroup
        if hit and kind == "close":
            scan.take(hit)
            self.damaged_bars = self.damaged_bars or hit["damaged"]
        elif form.call.close or form.repair == "json_body":
            if not hit and form.repair == "bare_call" and (yield from scan.peek(LINE_END)):
                kind = "next_call"
            if kind in (None, "argument") or (kind == "end" and scan.truncated):
                raise Malformed
            if form.expects_closer:
                self.emitter.repair("missing_call_closer")
        self.end_call()
        if form.call.close:
            yield from self.turn.skip_repeats(form.close)

    def close_group(self) -> Reader[bool]:
        """Reads the closer of the section or wrapper, if it comes next. Stray closers may precede or replace it."""
        scan, compiled = self.scan, self.compiled
        if not compiled.format.group:
            return False
        with scan.attempt(keep_ran_out=True) as attempt:
            for strays in range(_MAX_STRAYS):
                closer = yield from scan.accept(compiled.group_close)
                if closer or (strays and not self.bare and (yield from scan.peek(AT_END))):
                    attempt.commit()
                    self.damaged_bars = self.damaged_bars or (closer["damaged"] if closer else None)
                    if strays:
                        self.emitter.repair("stray_closer")
                    yield from self.turn.skip_repeats(compiled.group_close)
                    return True
                if not (yield from scan.accept(STRAY_CLOSER)):
                    break
        return False

    def empty_call(self, form: CallForm, name: str) -> Reader[None]:
        """Reads a call with no arguments.

        Without a closer the text may be prose that mentions a marker, so it then needs a wrapper and an offered name.
        """
        start = self.scan.position
        hit = yield from self.scan.peek(form.after_value)
        if not hit:
            with self.scan.attempt(keep_ran_out=True):
                if (yield from self.skip_strays(form)):
                    hit = yield from self.scan.peek(form.after_value)
        closed = hit and hit.lastgroup in ("close", "group")
        if not hit or not (closed or (not self.bare and self.offered(name) and not self.scan.cut)):
            raise Malformed
        self.start_call(name, body=start)
        if hit.lastgroup == "next_call":  # What follows may be this call's arguments, under a repeated header.
            self.emitter.ambiguous(start, start)
        yield from self.close_call(form)

    def skip_value_closers(self, form: CallForm) -> Reader[bool]:
        """Skips repetitions of a value's closer, and returns whether there were any."""
        start = self.scan.position
        for _ in range(_MAX_STRAYS):
            if not (yield from self.scan.accept(form.value_close)):
                break
        return self.scan.position > start

    def skip_strays(self, form: CallForm) -> Reader[set[str | None]]:
        """Skips closers that close nothing, if the call ends after them, and returns their kinds."""
        scan, kinds = self.scan, set[str | None]()
        with scan.attempt(keep_ran_out=True) as attempt:
            for _ in range(_MAX_STRAYS):
                if not (stray := (yield from scan.accept(form.stray))):
                    break
                kinds.add(stray.lastgroup)
                if (hit := (yield from scan.peek(form.after_value))) and hit.lastgroup != "argument":
                    attempt.commit()
                    return kinds
        return set()


class ArgumentKeys:
    """Tracks the keys of one call in any notation, and repairs padded keys and needlessly wrapped arguments.

    A reader passes each key to `key`, and then passes the JSON of the key and its value to `write`.
    """

    __slots__ = ("_branch", "_emitter", "_held", "_name", "shape", "used", "write")

    def __init__(self, emitter: Emitter, name: str, shape: Shape, branch: Shape | None) -> None:
        self._emitter, self._name, self.shape, self._branch = emitter, name, shape, branch
        self._held: list[str] | None = None
        self.used: set[str] = set()
        self.write: Sink = emitter.arguments

    def key(self, written: str, *, quoted: bool = False) -> str:
        """Records a key, and returns it without padding.

        Inside quotes, spaces count as padding only if the key without them is declared.
        """
        key, shape = written, self.shape
        if not shape.declares(key):
            if key != key.strip() and (not quoted or shape.declares(key.strip())):
                key = key.strip()
                self._emitter.repair("padded_key")
            if not self.used and key in ("name", _WRAPPER) and not shape.declares(key):
                self._hold()
        if len(key) > _MAX_NAME:
            raise Malformed
        if key in self.used:
            self._emitter.repair("repeated_key")
        self.used.add(key)
        return key

    def member(self, key: str) -> Shape:
        """The shape of this key's value."""
        if self._held is not None and key == _WRAPPER:
            return self._branch or self.shape
        return (self._branch if self._branch and self._branch.declares(key) else self.shape).member(key)

    def write_all(self, arguments: str) -> None:
        """Takes all the arguments at once, as one JSON object."""
        if any(len(key) > _MAX_NAME for key in _decode_members(arguments)):
            raise Malformed
        self._hold()
        if arguments[1:-1]:
            self.write(arguments[1:-1])

    def expects(self, key: str) -> bool:
        """Whether the tool declares the key, and the call has not used it yet."""
        return key not in self.used and self.shape.declares(key)

    def runs_into_value(self, key: str) -> bool:
        """Whether a key inside a marker has lost its terminator, and so includes the beginning of its value."""
        if self.shape.declares(key):
            return False
        word = _WORD_AND_MORE.match(key)
        return '"' in key or bool(word and any(self.expects(word[1][:end]) for end in range(1, len(word[1]) + 1)))

    def _hold(self) -> None:
        """Holds the arguments until the call's end shows whether the real arguments stand inside a wrapper object."""
        if self.shape.lists_keys and not self.shape.declares(_WRAPPER):
            self._held = []
            self.write = self._held.append

    def close(self) -> None:
        """Emits the arguments that were held, without their wrapper if they have one."""
        if self._held:
            text = "".join(self._held)
            if (inner := self._unwrapped(text)) is not None:
                self._emitter.repair("wrapped_arguments")
                text = inner
            if text:
                self._emitter.arguments(text)

    def _unwrapped(self, text: str) -> str | None:
        """The members inside an `arguments` wrapper, or None if `text` is not just such a wrapper."""
        try:
            outer = _decode_members(f"{{{text}}}")
            if "name" in outer and msgspec.json.decode(outer["name"]) == self._name:
                del outer["name"]
            if outer.keys() != {_WRAPPER}:
                return None
            inner = bytes(outer[_WRAPPER]).decode()
            inner = msgspec.json.decode(inner, type=str).strip() if inner[0] == '"' else inner
            keys = _decode_members(inner)
        except (msgspec.DecodeError, RecursionError):
            return None
        return inner[1:-1] if not keys or any(map(self.shape.declares, keys)) else None


def _normalised_name(name: str) -> str:
    return _SEPARATORS.sub("", name.removeprefix("functions.")).lower()
