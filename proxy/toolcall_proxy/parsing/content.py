"""Reads the answer's text and calls. A call that is only an example, such as one in Markdown code, stays text."""

import functools
from collections import Counter

from toolcall_proxy.core.events import Repair, Text
from toolcall_proxy.parsing.arguments.literals import AT_END, LINE_END
from toolcall_proxy.parsing.context import ParseState
from toolcall_proxy.parsing.emitter import Paragraph
from toolcall_proxy.parsing.lexer.compiled_format import BLANK_LINE, CODE_DELIMITERS, CallLead, call_lead_of
from toolcall_proxy.parsing.lexer.patterns import Hit, Markers, Pattern
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner, discard
from toolcall_proxy.parsing.tool_calls import read_calls

_MAY_BEGIN_REMAINS = (CallLead.OPENER, "call_closer")
_DELIMITER = Markers(delimiter=CODE_DELIMITERS)
_REST_OF_LINE = Markers(rest=[Pattern(r"[^`\n]{0,200}+`?+")])
_LINE_BREAK = Markers(quoted=[Pattern(r"\n {0,3}+>", "\n")], other=[Pattern(r"\n", "\n")])
_QUOTED_MARKERS = Markers(quoted=[Pattern(r"(?P<text>[^`\n]{0,300}+)(?<=[>\]])(?P<ticks>`{1,64}+)(?!\w)")])
_SENTENCE_ENDS = frozenset(".:!?。：！？")


class AnswerReader:
    """Reads the answer, or one content message of a channel format, and tracks the Markdown code in it.

    `wrapped` says that the answer's opener has already come, in the prompt or in a message header.
    """

    def __init__(self, turn: ParseState, *, wrapped: bool) -> None:
        self._turn = turn
        self._wrapped = wrapped
        self._delimiter = ""  # The backticks or tildes that opened the current code span or block.
        self._in_block = False
        self._blocks_close = True  # This becomes False once a code block is known to stay open to the end.
        # This reader only finds out whether a code span or block closes. See `_skip_code`.
        self._looking_ahead = False
        # The last result of `_prose_follows`, which holds for all calls that begin before `_checked_until`.
        self._prose_after_calls, self._checked_until = False, 0
        self._unquoted_until = 0  # No quotation ends before this position.
        self._remains = RemainsReader(turn)

    def read(self) -> Reader[bool]:
        """Reads to the end of the turn or message.

        A lookahead stops where its code span or block ends, and returns True if a delimiter closed it.
        """
        turn = self._turn
        scan, emitter, compiled = turn.scan, turn.emitter, turn.compiled
        while True:
            if emitter.blank and not self._delimiter:
                yield from self._read_beginning()
            in_span = self._delimiter and not self._in_block
            hit = yield from scan.until(compiled.in_code_span if in_span else compiled.in_answer, emitter.write)
            kind = hit and hit.lastgroup
            if not hit or kind == "message_end" or (kind == "message_start" and (yield from self._is_message(hit))):
                return False
            if kind in _MAY_BEGIN_REMAINS and not self._delimiter and (yield from self._remains.skip()):
                continue
            start = scan.position
            if lead := turn.call_lead_at(hit):
                yield from self._read_calls(lead)
            if scan.position > start:
                continue
            if kind == "answer_closer":
                yield from self._read_closer(hit)
            elif hit[0][0] in "`~" and (delimiter := (yield from scan.accept(_DELIMITER))):
                opened = self._delimiter
                yield from self._read_delimiter(delimiter[0])
                if self._looking_ahead and self._delimiter != opened:
                    return not self._delimiter
            else:
                if not self._delimiter:
                    yield from self._remains.note_text(is_closer=kind == "call_closer")
                emitter.write(scan.take(hit))
                if kind == "blank_line":
                    self._delimiter = ""
                    if self._looking_ahead:
                        return False
                elif kind == "line_start":
                    yield from self._read_unopened_call()

    def _read_beginning(self) -> Reader[None]:
        """At the start of a segment, reads the answer's opener and any calls that lack an opener of their own."""
        turn, scan = self._turn, self._turn.scan
        if turn.compiled.format.content and not self._wrapped and (yield from scan.accept(turn.compiled.content_open)):
            self._wrapped = True
            turn.emitter.begin(Text)
        while turn.tools and turn.accepts_calls and (lead := (yield from self._unmarked_call_lead())):
            if not (yield from read_calls(turn, lead)):
                break

    def _unmarked_call_lead(self) -> Reader[CallLead | None]:
        """The way in which a call may begin here with a tool's name, or with the ending of an opener."""
        scan, compiled = self._turn.scan, self._turn.compiled
        if compiled.may_begin_with_name and (yield from scan.begins(self._turn.tools)):
            return CallLead.BARE_OPENER if compiled.opens_with_name else CallLead.SUSPECTED
        return CallLead.SUSPECTED if (yield from scan.peek(compiled.opener_ending)) else None

    def _read_unopened_call(self) -> Reader[None]:
        """At the start of a line, a tool's name may begin a call that lacks its opener."""
        turn = self._turn
        if turn.accepts_calls and (yield from turn.scan.begins(turn.tools)):
            yield from self._read_calls(CallLead.SUSPECTED)

    def _read_calls(self, lead: CallLead) -> Reader[None]:
        """Reads the calls that may begin here, or emits them as text if the Markdown marks them as an example."""
        turn, scan = self._turn, self._turn.scan
        to_user = self._wrapped and turn.compiled.format.channels
        paragraph = turn.emitter.paragraph
        set_apart = to_user or paragraph.indented or paragraph.in_blockquote
        if not self._looking_ahead and (
            set_apart or self._delimiter or paragraph.closing_quote or lead is CallLead.SUSPECTED
        ):
            with scan.recording() as start:
                if lead is CallLead.SUSPECTED:
                    lookahead = turn.lookahead()
                    if not (yield from read_calls(lookahead, lead)):
                        return
                    set_apart |= Repair("foreign_call") in lookahead.emitter.events
                    scan.rewind(start)
                if (
                    (yield from self._skip_code())
                    or (paragraph.in_blockquote and (yield from _skip_quoted_line(scan)))
                    or (paragraph.closing_quote and (yield from self._skip_quotation(lead, paragraph)))
                    or (set_apart and (yield from self._skip_example(lead, paragraph)))
                ):
                    turn.emitter.write(scan.text_since(start))
                    return
        yield from read_calls(turn, lead)

    def _skip_code(self) -> Reader[bool]:
        """Moves to the end of the open code span or block, if it closes. If it never closes, it is not code."""
        turn, scan = self._turn, self._turn.scan
        delimiter, in_block = self._delimiter, self._in_block
        if not delimiter:
            return False
        self._delimiter, self._in_block = "", False
        # Markers that stand alone in backticks are settled at once. If they were read as a call, they would swallow the
        # text after them.
        if not in_block and (quoted := (yield from scan.peek(_QUOTED_MARKERS))) and quoted["ticks"] == delimiter:
            scan.take(quoted)
            return True
        ahead = AnswerReader(turn.lookahead(), wrapped=False)
        ahead._delimiter, ahead._in_block, ahead._looking_ahead = delimiter, in_block, True
        with scan.attempt() as attempt:
            closed = yield from ahead.read()
            if not scan.may_reread:
                turn.no_calls_before = ahead._turn.no_calls_before
            if closed:
                attempt.commit()
            else:
                self._blocks_close &= not in_block
        return closed

    def _skip_quotation(self, lead: CallLead, paragraph: Paragraph) -> Reader[bool]:
        """Moves past the calls that begin here, if the open quotation ends after them and in their paragraph."""
        scan, lookahead = self._turn.scan, self._turn.lookahead()
        if scan.position < self._unquoted_until:
            return False
        with scan.attempt() as attempt:
            yield from read_calls(lookahead, lead)
            if scan.position == attempt.start:  # A quoted call is often not valid, since its own quotes are escaped.
                return self._is_broken_example(lookahead, paragraph.begins_quotation)
            yield from _prose_follows(lookahead)
            with scan.attempt():
                hit = yield from scan.until(_end_of_quotation(paragraph.closing_quote), discard)
                closes = bool(hit and hit.lastgroup == "quote")
                self._unquoted_until = 0 if closes else scan.position
            if closes:
                attempt.commit()
        return closes

    def _is_broken_example(self, lookahead: ParseState, set_apart: bool) -> bool:
        """Whether text that could not be read as a call is an example. If so, no call may open inside it."""
        if is_example := set_apart and not lookahead.scan.ran_out:
            self._turn.no_calls_before, self._turn.after_malformed = (
                lookahead.no_calls_before,
                lookahead.after_malformed,
            )
        return is_example

    def _skip_example(self, lead: CallLead, paragraph: Paragraph) -> Reader[bool]:
        """Moves past the call that begins here, if prose follows it."""
        scan, lookahead = self._turn.scan, self._turn.lookahead()
        with scan.attempt() as attempt:
            yield from read_calls(lookahead, lead)
            if scan.position == attempt.start:  # An example is often not a valid call, since it has placeholders.
                return self._is_broken_example(lookahead, paragraph.indented or paragraph.in_blockquote)
            if attempt.start >= self._checked_until:
                with scan.attempt():
                    self._prose_after_calls = yield from _prose_follows(lookahead)
                    self._checked_until = scan.position
            if self._prose_after_calls:
                attempt.commit()
        return self._prose_after_calls

    def _read_delimiter(self, delimiter: str) -> Reader[None]:
        """Opens or closes a code block or span."""
        emitter = self._turn.emitter
        is_fence = len(delimiter) >= 3 and emitter.indent is not None and self._blocks_close
        emitter.write(delimiter)
        line = (yield from self._turn.scan.peek(_REST_OF_LINE)) if is_fence else None
        if self._in_block:
            if line and delimiter.startswith(self._delimiter) and not line[0].strip():
                self._delimiter, self._in_block = "", False
        elif delimiter == self._delimiter:
            self._delimiter = ""
        # With more backticks on its line, the delimiter opens a span instead.
        elif line and not line[0].endswith("`"):
            self._delimiter, self._in_block = delimiter, True
        elif not self._delimiter and delimiter[0] == "`":
            self._delimiter = delimiter

    def _read_closer(self, hit: Hit) -> Reader[None]:
        """Reads the answer's closer, which is only text if more text follows on its line.

        If the answer had no opener, or a code block is open, text on a later line has the same effect.
        """
        turn, scan = self._turn, self._turn.scan
        closer = scan.take(hit)
        after = yield from scan.peek(turn.compiled.after_content)
        if not after or after.lastgroup != "text" or (self._wrapped and "\n" in after[1] and not self._in_block):
            if not self._wrapped:
                turn.emitter.repair("stray_closer")
            self._wrapped = False
            turn.emitter.skip_calls()
            yield from turn.skip_repeats(turn.compiled.content_close)
        else:
            turn.emitter.write(closer)

    def _is_message(self, start: Hit) -> Reader[bool]:
        """Whether a header follows the marker that starts a message, which in some formats is as ordinary as `>>>`."""
        scan = self._turn.scan
        with scan.attempt():
            scan.take(start)
            header = yield from scan.peek(self._turn.compiled.message_header)
        return header is not None and (header.lastgroup != "named_recipient" or header["name"] in self._turn.tools)


def _skip_quoted_line(scan: Scanner) -> Reader[bool]:
    """Moves to the end of the line, if the blockquote continues after it. A real call has no `>` before each line."""
    with scan.attempt() as attempt:
        hit = yield from scan.until(_LINE_BREAK, discard)
        if hit and hit.lastgroup == "quoted":
            attempt.commit()
    return scan.position > attempt.start


@functools.cache
def _end_of_quotation(quote: str) -> Markers:
    return Markers(quote=[quote], blank_line=[BLANK_LINE])


def _prose_follows(lookahead: ParseState) -> Reader[bool]:
    """Moves past any further calls, and returns whether prose comes next in this message."""
    scan = lookahead.scan
    while (hit := (yield from scan.peek(lookahead.compiled.after_call))) and (lead := call_lead_of(hit)):
        start = scan.position
        yield from read_calls(lookahead, lead)
        if scan.position == start:  # Neither a malformed call nor the next message's header counts as prose.
            is_message_header = lead is CallLead.BARE_OPENER and lookahead.compiled.format.channels
            return lead is not CallLead.OPENER and not is_message_header
    return not hit


class RemainsReader:
    """Finds the remains of a call in one answer: closers that close nothing, and wrappers with nothing in them.

    Beside a call, remains are dropped. Anywhere else they are text. If they end the turn, the model probably meant to
    make a call, so their position is recorded for the server, which may ask the model again. The reader is told of
    each marker that stays text, since a closer may pair with one.
    """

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
