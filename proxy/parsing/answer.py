"""The answer: text and calls, with an eye on Markdown code blocks, where a call is an example."""

from proxy.core.events import Text
from proxy.parsing.calls import read_calls
from proxy.parsing.markers import Hit, Markers, Pattern
from proxy.parsing.scanner import Reader
from proxy.parsing.state import ParseState
from proxy.parsing.syntax import FENCES

_FENCE = Markers(fence=FENCES)
_REST_OF_LINE = Markers(rest=[Pattern(r"[^`\n]{0,200}+`?+")])


class AnswerReader:
    def __init__(self, turn: ParseState, *, wrapped: bool, fence: str = "") -> None:
        self.turn = turn
        self.wrapped = wrapped
        self.fence = fence  # that of the open code block
        self.rehearsing = bool(fence)
        self.blocks_close = True

    def read(self) -> Reader[bool]:
        """Read to the end of the turn, or of the message. A rehearsal stops, with True, where its code block closes."""
        turn = self.turn
        scan, out, syntax = turn.scan, turn.out, turn.syntax
        while True:
            if out.blank and not self.fence and (syntax.format.content or syntax.named_at_start):
                yield from self._read_beginning()
            hit = yield from scan.until(syntax.in_block if self.fence else syntax.in_answer, out.write)
            if not hit or hit.lastgroup == "over" or (hit.lastgroup == "start" and (yield from self._is_message(hit))):
                return False
            start = scan.position
            if turn.may_open(hit):
                yield from self._read_calls(hit)
            if scan.position > start:
                continue
            if hit.lastgroup == "close":
                yield from self._read_closer(hit)
            elif out.indent is not None and self.blocks_close and (fence := (yield from scan.accept(_FENCE))):
                yield from self._read_fence(fence[0])
                if self.rehearsing and not self.fence:
                    return True
            else:
                out.write(scan.take(hit))

    def _read_beginning(self) -> Reader[None]:
        turn, scan = self.turn, self.turn.scan
        if turn.syntax.format.content and not self.wrapped and (yield from scan.accept(turn.syntax.content_open)):
            self.wrapped = True
            turn.out.begin(Text)
        while turn.syntax.named_at_start and scan.position >= turn.barrier and (yield from scan.begins(turn.tools)):
            if not (yield from read_calls(turn, bare=True)):
                break

    def _read_calls(self, hit: Hit) -> Reader[None]:
        turn, scan = self.turn, self.turn.scan
        if self.fence and not self.rehearsing:
            with scan.recording() as start:
                closed = yield from AnswerReader(turn.lookahead(), wrapped=False, fence=self.fence).read()
                self.fence, self.blocks_close = "", closed
                if closed:
                    turn.out.write(scan.text_since(start))
                    return
                scan.rewind(start)
        yield from read_calls(turn, bare=hit.lastgroup != "call")

    def _read_fence(self, fence: str) -> Reader[None]:
        self.turn.out.write(fence)
        line = yield from self.turn.scan.peek(_REST_OF_LINE)
        rest = line[0] if line else ""
        if not self.fence:
            self.fence = "" if rest.endswith("`") else fence  # with more backticks on its line it is inline code
        elif fence.startswith(self.fence) and not rest.strip():
            self.fence = ""

    def _read_closer(self, hit: Hit) -> Reader[None]:
        """The answer's closer counts unless the line goes on after it. With no opener, no text at all may follow."""
        turn, scan = self.turn, self.turn.scan
        closer = scan.take(hit)
        after = yield from scan.peek(turn.syntax.after_content)
        if not after or after.lastgroup != "text" or (self.wrapped and "\n" in after[1] and not self.fence):
            if not self.wrapped:
                turn.out.repair("stray_closer")
            self.wrapped = False
            turn.out.skip_calls()
            yield from turn.skip_repeats(turn.syntax.content_close)
        else:
            turn.out.write(closer)

    def _is_message(self, start: Hit) -> Reader[bool]:
        """Whether a header follows the start of a message, which in some formats is as plain as `>>>`."""
        scan = self.turn.scan
        with scan.recording() as position:
            scan.take(start)
            header = yield from scan.peek(self.turn.syntax.header)
            scan.rewind(position)
        return header is not None and (header.lastgroup != "named" or header["name"] in self.turn.tools)
