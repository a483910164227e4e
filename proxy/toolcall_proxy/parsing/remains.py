"""Finds the remains of a call in the answer: closers that close nothing, and wrappers with nothing in them.

Beside a call, remains are dropped. Anywhere else they are text. If they end the turn, the model probably meant to make
a call, so their position is recorded for the server, which may ask the model again.
"""

from collections import Counter

from toolcall_proxy.parsing.arguments.literals import AT_END, LINE_END
from toolcall_proxy.parsing.context import ParseState
from toolcall_proxy.parsing.lexer.compiled_format import CallLead, call_lead_of
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.tool_calls import read_calls

_SENTENCE_ENDS = frozenset(".:!?。：！？")


class RemainsReader:
    """Reads the remains in one answer. It is told of each marker that stays text, since a closer may pair with one."""

    def __init__(self, turn: ParseState) -> None:
        self._turn = turn
        self._unclosed = Counter[str | None]()  # For each pair of markers, the openers in the text that await a closer.
        self._judged_until = 0  # The remains before this position have been found to be text.

    def note_text(self, *, is_closer: bool) -> Reader[None]:
        """Notes that the marker which comes next stays text."""
        compiled = self._turn.compiled
        if hit := (yield from self._turn.scan.peek(compiled.markup_close if is_closer else compiled.markup_open)):
            self._unclosed[hit.lastgroup] = max(0, self._unclosed[hit.lastgroup] + (-1 if is_closer else 1))

    def skip(self) -> Reader[bool]:
        """Drops the remains that begin here, if they stand beside a call. Otherwise the scanner stays put."""
        turn, scan, emitter = self._turn, self._turn.scan, self._turn.emitter
        if scan.position < self._judged_until or not turn.accepts_calls or not (yield from self._peek_piece()):
            return False
        with scan.attempt() as attempt:
            while length := (yield from self._peek_piece()):
                scan.rewind(scan.position + length)
            self._judged_until = scan.position
            # A sentence may mention a closer. Remains begin a line, adjoin a finished sentence, or take several lines.
            stands_apart = emitter.indent is not None or emitter.paragraph.last in _SENTENCE_ENDS
            if not stands_apart and "\n" not in scan.text_since(attempt.start):
                return False
            follows_call = emitter.blank and emitter.complete_calls > 0
            ends_turn, precedes_call = yield from self._look_past(follows_call=follows_call)
            if precedes_call or (follows_call and (ends_turn or (yield from scan.peek(LINE_END)))):
                attempt.commit()
                emitter.repair("stray_closer")
                if follows_call:
                    emitter.skip_calls()
            elif ends_turn:
                emitter.remains_start = attempt.start
                emitter.repair("call_remains")
        return attempt.committed

    def _peek_piece(self) -> Reader[int]:
        """The length of the empty wrapper or unpaired closer that comes next, or 0 if there is neither."""
        hit = yield from self._turn.scan.peek(self._turn.compiled.remains)
        return len(hit[0]) if hit and not self._unclosed[hit.lastgroup] else 0

    def _look_past(self, *, follows_call: bool) -> Reader[tuple[bool, bool]]:
        """Returns whether the turn ends here, and whether a call begins here. The answer's closer may come first.

        A malformed call counts too, so that the text before a call is the same after the call has been retried.
        """
        turn, scan = self._turn, self._turn.scan
        with scan.attempt():
            yield from scan.accept(turn.compiled.content_close)
            if (yield from scan.peek(AT_END)):
                return True, False
            lead = call_lead_of((yield from scan.peek(turn.compiled.after_call)))
            if lead is None or lead is CallLead.SUSPECTED:
                return False, False
            if follows_call:  # The remains are dropped whatever the opener begins, so the call need not be held.
                return False, True
            lookahead = turn.lookahead()
            yield from read_calls(lookahead, lead)
            return False, bool(lookahead.emitter.calls)
