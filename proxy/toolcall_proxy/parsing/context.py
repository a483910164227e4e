"""The state that readers share: a ParseState for the turn, and a CallContext for each text that may hold calls."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from toolcall_proxy.core.client_json import Schema
from toolcall_proxy.formats.definition import fill
from toolcall_proxy.parsing.arguments.coercion import Shape, Shapes, Value
from toolcall_proxy.parsing.arguments.keys import MAX_NAME, ArgumentKeys
from toolcall_proxy.parsing.arguments.literals import AT_END, LINE_END, Malformed
from toolcall_proxy.parsing.emitter import Output
from toolcall_proxy.parsing.lexer.call_forms import STRAY_CLOSER, CallForm
from toolcall_proxy.parsing.lexer.compiled_format import Syntax
from toolcall_proxy.parsing.lexer.patterns import Hit, Markers
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner
from toolcall_proxy.parsing.parsed_call import ParsedCall

# The kinds of marker at which prose may turn into a call:
#   call     an opener that is surely meant as one
#   bare     an opener without its wrapper, so that the name must be an offered tool's
#   bracket  the first bracket of a call that has no opener, at the start of a line
#   guess    a tag or bracket that starts a line, or a tag like the opener, where `recovery` may find a call
CALL_KINDS = ("call", "bare", "bracket", "guess")
_MAX_STRAYS = 8
_SEPARATORS = re.compile(r"[\s_.-]")


class ValueEnd(NamedTuple):
    """Where an unescaped value ends. One that is "open" runs to the end of the turn."""

    position: int
    kind: Literal["closed", "unclosed", "malformed", "open"]


@dataclass(slots=True)
class ParseState:
    scan: Scanner
    syntax: Syntax
    tools: Mapping[str, Schema]
    shapes: Shapes
    out: Output
    respell_names: bool = False
    stop_at_malformed: bool = True
    tentative: bool = False  # This is a lookahead, so what it reads as a call may turn out to be a draft or an example.
    barrier: int = 0  # No call opens before this position, which lies inside text that only looked like a call.
    after_malformed: bool = False  # The text may be the rest of a malformed call, so no call is guessed in it.
    foreign: bool = False  # `syntax` is another family's.
    # The readings that were chosen, and how many choices the lookaheads and the parser itself have made.
    chosen: defaultdict[Syntax, dict[int, ValueEnd]] = field(default_factory=lambda: defaultdict(dict))
    choices: Counter[bool] = field(default_factory=Counter)

    @property
    def value_ends(self) -> dict[int, ValueEnd]:
        """Where each value ends in the chosen reading, by the position at which the value starts."""
        return self.chosen[self.syntax]

    @property
    def takes_calls(self) -> bool:
        stopped = self.stop_at_malformed and self.out.malformed and not self.tentative
        return self.scan.position >= self.barrier and not stopped

    def lookahead(self) -> "ParseState":
        """A copy whose events are not delivered, for reading text whose meaning depends on what follows."""
        out = Output()
        out.blank = self.out.indent is not None
        return replace(self, out=out, tentative=True)

    def may_open(self, hit: Hit) -> bool:
        """Whether a call may begin at a marker found in prose."""
        kind = hit.lastgroup
        if kind not in CALL_KINDS or not self.takes_calls:
            return False
        return kind in ("call", "bare") or self.out.indent == "" or (kind == "guess" and hit["similar"] is not None)

    def skip_repeats(self, closer: Markers) -> Reader[None]:
        while (yield from self.scan.accept(closer)):
            self.out.repair("repeated_closer")


@dataclass(slots=True)
class CallContext:
    """The calls that begin at one marker, and the steps that begin and end each of them."""

    turn: ParseState
    scan: Scanner
    syntax: Syntax
    out: Output
    bare: bool  # The current call has no wrapper, so its name must be an offered tool's.
    opening: int  # The position of the first marker.
    begins_line: bool
    after_last_call: int  # A malformed call is given back as text from this position on.
    surely_meant: bool = False  # What broke was a call, even if it names no tool.
    branch: Shape | None = None  # The part of the tool's union that the current call's constants select.
    damaged_bars: str | None = None  # The first damaged bar in any marker of these calls.
    arguments: ArgumentKeys = field(init=False)

    @classmethod
    def of(cls, turn: ParseState, *, bare: bool) -> "CallContext":
        at = turn.scan.position
        turn.out.call = ParsedCall(turn.syntax.format, at)
        return cls(turn, turn.scan, turn.syntax, turn.out, bare, at, turn.out.indent is not None, at)

    def lookahead(self) -> "CallContext":
        return CallContext.of(self.turn.lookahead(), bare=self.bare)

    def name_in(self, hit: Hit, hole: str) -> str:
        name: str = hit[hole]
        return name.replace("&quot;", '"').replace("&amp;", "&") if self.syntax.format.escaped_names else name

    def offered(self, name: str) -> str | None:
        """The offered tool that a name stands for: the name itself, or the name without the template's decoration."""
        tools, decoration = self.turn.tools, self.syntax.format.decorated_name
        if name in tools:
            return name
        if not decoration:
            return None
        start, fixed = decoration.index("{name}"), len(fill(decoration))
        plain = name[start : start + (len(name) - fixed) // decoration.count("{name}")]
        return plain if plain in tools and fill(decoration, name=plain) == name else None

    def _respelled(self, name: str) -> str | None:
        """The one offered name that differs from this one only in case, separators or a `functions.` prefix."""
        if not self.turn.respell_names or self.bare:
            return None
        plain = _plain_name(name)
        alike = [offered for offered in self.turn.tools if _plain_name(offered) == plain]
        return alike[0] if len(alike) == 1 else None

    def shape_of(self, name: str) -> Shape:
        return self.turn.shapes[self.offered(name) or self._respelled(name) or name]

    def start_call(self, name: str, body: int | None = None) -> None:
        """`body` is where the arguments begin, unless the call's record has that already."""
        offered, call = self.offered(name), self.out.call
        if not name or len(name) > MAX_NAME or (self.bare and not offered):
            raise Malformed
        call.name = offered or self._respelled(name) or name
        call.body = call.body if body is None else body
        call.respelled = call.name != name and not offered
        self.out.start_call(call.name)
        if call.name != name:
            self.out.repair("respelled_name" if call.respelled else "decorated_name")
        self.arguments = ArgumentKeys(self.out, call.name, self.turn.shapes[call.name], self.branch)

    def begin_header(self) -> None:
        self.out.call = ParsedCall(self.syntax.format, self.scan.position)

    def end_call(self) -> None:
        self.arguments.close()
        self.after_last_call = self.scan.position
        self.out.end_call(self.after_last_call)

    def close_value(self, value: Value, *, owns_newline: bool, holds_markers: bool = False) -> None:
        """Writes the rest of an untyped value. One that fits no expected type stays text, unless it holds markup."""
        json, fit = value.close(owns_newline=owns_newline)
        if holds_markers and fit != "fits":
            raise Malformed
        if fit == "broken_json":
            self.out.call.arguments[-1].broken_json = True
            self.out.repair("broken_json")
        self.arguments.write(json)

    def close_call(self, form: CallForm) -> Reader[None]:
        """Ends a call whose values are complete. It is malformed if other text follows them."""
        scan, call, start = self.scan, self.out.call, self.scan.position
        hit = yield from scan.peek(form.after_value)
        if not hit and (strays := (yield from self.skip_strays(form))):
            self.out.repair("stray_closer")
            if "value" in strays and self.arguments.shape.keys:  # It may close a value that lost its opener.
                start = start if call.body is None or call.format.call[0].has_tags else call.body
                self.out.ambiguous(start, start)
            hit = yield from scan.peek(form.after_value)
        kind = hit and hit.lastgroup
        if hit and kind == "close":
            scan.take(hit)
            self.damaged_bars = self.damaged_bars or hit["damaged"]
        elif form.call.close or form.slip == "json_body":
            if not hit and form.slip == "bare_call" and (yield from scan.peek(LINE_END)):
                kind = "next"
            if kind in (None, "argument") or (kind == "end" and scan.truncated):
                raise Malformed
            if form.expects_closer:
                self.out.repair("missing_call_closer")
        self.end_call()
        if form.call.close:
            yield from self.turn.skip_repeats(form.close)

    def close_group(self) -> Reader[bool]:
        """Reads the closer of the section or wrapper, if it comes next. Stray closers may precede or replace it."""
        scan, syntax, start = self.scan, self.syntax, self.scan.position
        for strays in range(_MAX_STRAYS if syntax.format.group else 0):
            closer = yield from scan.accept(syntax.group_close)
            if closer or (strays and not self.bare and (yield from scan.peek(AT_END))):
                self.damaged_bars = self.damaged_bars or (closer["damaged"] if closer else None)
                if strays:
                    self.out.repair("stray_closer")
                yield from self.turn.skip_repeats(syntax.group_close)
                return True
            if not (yield from scan.accept(STRAY_CLOSER)):
                break
        scan.rewind(start)
        return False

    def empty_call(self, form: CallForm, name: str) -> Reader[None]:
        """Reads a call with no arguments. If it has no closer either, it may be prose that mentions a marker."""
        start = self.scan.position
        hit = yield from self.scan.peek(form.after_value)
        if not hit and (yield from self.skip_strays(form)):
            hit = yield from self.scan.peek(form.after_value)
            self.scan.rewind(start)
        closed = hit and hit.lastgroup in ("close", "group")
        if not hit or not (closed or (not self.bare and self.offered(name) and not self.scan.cut)):
            raise Malformed
        self.start_call(name, body=start)
        if hit.lastgroup == "next":  # What follows may be its arguments, under a repeated header.
            self.out.ambiguous(start, start)
        yield from self.close_call(form)

    def skip_value_closers(self, form: CallForm) -> Reader[bool]:
        """Skips the closers that repeat a value's own, and tells whether there were any."""
        start = self.scan.position
        for _ in range(_MAX_STRAYS):
            if not (yield from self.scan.accept(form.value_close)):
                break
        return self.scan.position > start

    def skip_strays(self, form: CallForm) -> Reader[set[str | None]]:
        """Skips closers that close nothing, if the call ends after them, and returns their kinds."""
        scan, start, kinds = self.scan, self.scan.position, set[str | None]()
        for _ in range(_MAX_STRAYS):
            if not (stray := (yield from scan.accept(form.stray))):
                break
            kinds.add(stray.lastgroup)
            if (hit := (yield from scan.peek(form.after_value))) and hit.lastgroup != "argument":
                return kinds
        scan.rewind(start)
        return set()


def _plain_name(name: str) -> str:
    return _SEPARATORS.sub("", name.removeprefix("functions.")).lower()
