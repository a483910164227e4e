"""What the readers share: a Turn, and within it a Reading of each text that may be a call."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from proxy.core.schemas import Schema
from proxy.formats.schema import fill
from proxy.parsing.arguments import ArgumentKeys
from proxy.parsing.forms import CallForm
from proxy.parsing.literals import LINE_END, Malformed
from proxy.parsing.markers import Hit, Markers
from proxy.parsing.output import Output
from proxy.parsing.scanner import Reader, Scanner
from proxy.parsing.shapes import Shapes
from proxy.parsing.syntax import Syntax

_MAX_STRAYS = 8


@dataclass(slots=True)
class ParseState:
    scan: Scanner
    syntax: Syntax
    tools: Mapping[str, Schema]
    shapes: Shapes
    out: Output
    barrier: int = 0  # no call opens before this position: it lies inside a malformed call

    def lookahead(self) -> "ParseState":
        """The same text with events that go nowhere, for reading what is held until its meaning is sure."""
        return replace(self, out=Output())

    def may_open(self, hit: Hit) -> bool:
        """Whether a call may begin at a marker found in prose."""
        if hit.lastgroup not in ("call", "bare", "bracket") or self.scan.position < self.barrier:
            return False
        return hit.lastgroup != "bracket" or self.out.indent == ""

    def skip_repeats(self, closer: Markers) -> Reader[None]:
        while (yield from self.scan.accept(closer)):
            self.out.repair("repeated_closer")


@dataclass(slots=True)
class CallContext:
    """One attempt at calls, with the steps that begin and end each of them."""

    turn: ParseState
    scan: Scanner
    syntax: Syntax
    out: Output
    bare: bool  # the call in hand has no wrapper, so its name must be an offered tool's
    opening: int  # where the first marker stands
    begins_line: bool
    after_last_call: int  # where the last complete call ended; a malformed one is text from here on
    arguments: ArgumentKeys = field(init=False)

    @classmethod
    def of(cls, turn: ParseState, *, bare: bool) -> "CallContext":
        at = turn.scan.position
        return cls(turn, turn.scan, turn.syntax, turn.out, bare, at, turn.out.indent is not None, at)

    def lookahead(self) -> "CallContext":
        return CallContext.of(self.turn.lookahead(), bare=self.bare)

    def name_in(self, hit: Hit, hole: str) -> str:
        name: str = hit[hole]
        return name.replace("&quot;", '"').replace("&amp;", "&") if self.syntax.format.escaped_names else name

    def offered(self, name: str) -> str | None:
        """The offered tool that a name stands for: itself, or the one that the template decorates so."""
        tools, decoration = self.turn.tools, self.syntax.format.decorated_name
        if name in tools:
            return name
        if not decoration:
            return None
        start, fixed = decoration.index("{name}"), len(fill(decoration))
        plain = name[start : start + (len(name) - fixed) // decoration.count("{name}")]
        return plain if plain in tools and fill(decoration, name=plain) == name else None

    def start_call(self, name: str) -> None:
        offered = self.offered(name)
        if not name or (self.bare and not offered):
            raise Malformed
        self.out.start_call(offered or name)
        if offered and offered != name:
            self.out.repair("decorated_name")
        self.arguments = ArgumentKeys(self.out, offered or name, self.turn.shapes[offered or name])

    def begin_header(self) -> None:
        first = self.after_last_call == self.opening
        self.out.spans.begin_call(self.syntax.format, self.opening if first else self.scan.position)

    def end_call(self) -> None:
        self.arguments.close()
        self.out.end_call()
        self.after_last_call = self.scan.position

    def doubt(self, value: str) -> None:
        """Note a value, as the model wrote it, that holds a trace of the format's own markers."""
        if self.syntax.detector.finds_marker(value):
            self.out.repair("doubtful_value")

    def close_call(self, form: CallForm) -> Reader[None]:
        """End a call whose values are complete, if what follows may follow one."""
        scan = self.scan
        hit = yield from scan.peek(form.after_value)
        if not hit and (strays := (yield from self.skip_strays(form))):
            self.out.repair("stray_closer")
            if "value" in strays and self.arguments.shape.keys:  # it may close a value that lost its opener
                self.out.repair("doubtful_value")
            hit = yield from scan.peek(form.after_value)
        kind = hit and hit.lastgroup
        if hit and kind == "close":
            scan.take(hit)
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

    def empty_call(self, form: CallForm, name: str) -> Reader[None]:
        """End a call that is only its opener. With no closer either, prose that mentions a marker looks the same."""
        start = self.scan.position
        hit = yield from self.scan.peek(form.after_value)
        if not hit and (yield from self.skip_strays(form)):
            hit = yield from self.scan.peek(form.after_value)
            self.scan.rewind(start)
        closed = hit and hit.lastgroup in ("close", "group")
        if not hit or not (closed or (not self.bare and self.offered(name) and not self.scan.cut)):
            raise Malformed
        self.start_call(name)
        self.out.spans.begin_arguments(start)
        self.out.spans.end_value(start)
        if hit.lastgroup == "next":  # its arguments may be what follows
            self.out.repair("doubtful_value")
        yield from self.close_call(form)

    def skip_strays(self, form: CallForm) -> Reader[set[str | None]]:
        """Pass closers that close nothing, if the call ends after them. Gives their kinds."""
        scan, start, kinds = self.scan, self.scan.position, set[str | None]()
        for _ in range(_MAX_STRAYS):
            if not (stray := (yield from scan.accept(form.stray))):
                break
            kinds.add(stray.lastgroup)
            if (hit := (yield from scan.peek(form.after_value))) and hit.lastgroup != "argument":
                return kinds
        scan.rewind(start)
        return set()
