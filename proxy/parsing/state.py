"""The state that readers share: a ParseState for the turn, and a CallContext for each text that may hold calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from proxy.core.schemas import Schema
from proxy.formats.schema import fill
from proxy.parsing.arguments import MAX_NAME, ArgumentKeys
from proxy.parsing.forms import STRAY_CLOSER, CallForm
from proxy.parsing.literals import AT_END, LINE_END, Malformed
from proxy.parsing.markers import Hit, Markers
from proxy.parsing.output import Output
from proxy.parsing.scanner import Reader, Scanner
from proxy.parsing.shapes import Shape, Shapes
from proxy.parsing.syntax import Syntax

# The kinds of marker at which prose may turn into a call:
#   call     an opener that is surely meant as one
#   bare     an opener without its wrapper, so that the name must be an offered tool's
#   bracket  the first bracket of a call that has no opener, at the start of a line
#   guess    a tag or bracket that starts a line, or a tag like the opener, where `recovery` may find a call
CALL_KINDS = ("call", "bare", "bracket", "guess")
_MAX_STRAYS = 8


@dataclass(slots=True)
class ParseState:
    scan: Scanner
    syntax: Syntax
    tools: Mapping[str, Schema]
    shapes: Shapes
    out: Output
    barrier: int = 0  # No call opens before this position, which lies inside a malformed call.
    after_malformed: bool = False  # The text may be the rest of a malformed call, so no call is guessed in it.
    foreign: bool = False  # `syntax` is another family's.

    def lookahead(self) -> "ParseState":
        """A copy whose events are not delivered, for reading text whose meaning depends on what follows."""
        out = Output()
        out.blank = self.out.indent is not None
        return replace(self, out=out)

    def may_open(self, hit: Hit) -> bool:
        """Whether a call may begin at a marker found in prose."""
        kind = hit.lastgroup
        if kind not in CALL_KINDS or self.scan.position < self.barrier:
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
    branch: Shape | None = None  # The part of the tool's union that the current call's constants select.
    damaged_bars: str | None = None  # The first damaged bar in any marker of these calls.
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
        """The offered tool that a name stands for: the name itself, or the name without the template's decoration."""
        tools, decoration = self.turn.tools, self.syntax.format.decorated_name
        if name in tools:
            return name
        if not decoration:
            return None
        start, fixed = decoration.index("{name}"), len(fill(decoration))
        plain = name[start : start + (len(name) - fixed) // decoration.count("{name}")]
        return plain if plain in tools and fill(decoration, name=plain) == name else None

    def shape_of(self, name: str) -> Shape:
        return self.turn.shapes[self.offered(name) or name]

    def start_call(self, name: str) -> None:
        offered = self.offered(name)
        if not name or len(name) > MAX_NAME or (self.bare and not offered):
            raise Malformed
        self.out.start_call(offered or name)
        if offered and offered != name:
            self.out.repair("decorated_name")
        self.arguments = ArgumentKeys(self.out, offered or name, self.turn.shapes[offered or name], self.branch)

    def begin_header(self) -> None:
        first = self.after_last_call == self.opening
        self.out.spans.begin_call(self.syntax.format, self.opening if first else self.scan.position)

    def end_call(self) -> None:
        self.arguments.close()
        self.out.end_call()
        self.after_last_call = self.scan.position

    def doubt(self, value: str) -> None:
        """Reports a value as doubtful if its raw text holds one of the format's own markers."""
        if self.syntax.detector.finds_marker(value):
            self.out.repair("doubtful_value")

    def close_call(self, form: CallForm) -> Reader[None]:
        """Ends a call whose values are complete. It is malformed if other text follows them."""
        scan = self.scan
        hit = yield from scan.peek(form.after_value)
        if not hit and (strays := (yield from self.skip_strays(form))):
            self.out.repair("stray_closer")
            if "value" in strays and self.arguments.shape.keys:  # It may close a value that lost its opener.
                self.out.repair("doubtful_value")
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
        self.start_call(name)
        self.out.spans.begin_arguments(start)
        self.out.spans.end_value(start)
        if hit.lastgroup == "next":  # What follows may be its arguments, under a repeated header.
            self.out.repair("doubtful_value")
        yield from self.close_call(form)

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
