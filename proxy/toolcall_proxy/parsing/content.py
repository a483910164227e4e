"""Reads the answer's text and calls. A call that is only an example, such as one in Markdown code, stays text."""

import functools

from toolcall_proxy.core.events import Repair, Text
from toolcall_proxy.parsing.context import CALL_KINDS, ParseState
from toolcall_proxy.parsing.emitter import Paragraph
from toolcall_proxy.parsing.lexer.compiled_format import BLANK_LINE, CODE_DELIMITERS
from toolcall_proxy.parsing.lexer.patterns import Hit, Markers, Pattern
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner
from toolcall_proxy.parsing.tool_calls import read_calls

_DELIMITER = Markers(delimiter=CODE_DELIMITERS)
_REST_OF_LINE = Markers(rest=[Pattern(r"[^`\n]{0,200}+`?+")])
_LINE_BREAK = Markers(quoted=[Pattern(r"\n {0,3}+>", "\n")], other=[Pattern(r"\n", "\n")])
_QUOTED_MARKERS = Markers(quoted=[Pattern(r"(?P<text>[^`\n]{0,300}+)(?<=[>\]])(?P<ticks>`{1,64}+)(?!\w)")])


class AnswerReader:
    def __init__(self, turn: ParseState, *, wrapped: bool) -> None:
        self._turn = turn
        self._wrapped = wrapped
        self._delimiter = ""  # The backticks or tildes that opened the current code span or block.
        self._in_block = False
        self._blocks_close = True  # False once a block is known to stay open to the end.
        self._looking_ahead = False
        self._verdict = 0, False  # Whether prose follows the calls that stand before this position.
        self._unquoted_until = 0  # No quotation ends before this position.

    def read(self) -> Reader[bool]:
        """Reads to the end of the turn or message. A lookahead stops where its code ends, with True if it closed."""
        turn = self._turn
        scan, out, syntax = turn.scan, turn.out, turn.syntax
        while True:
            if out.blank and not self._delimiter:
                yield from self._read_beginning()
            in_span = self._delimiter and not self._in_block
            hit = yield from scan.until(syntax.in_span if in_span else syntax.in_answer, out.write)
            kind = hit and hit.lastgroup
            if not hit or kind == "over" or (kind == "start" and (yield from self._is_message(hit))):
                return False
            start = scan.position
            if turn.may_open(hit):
                yield from self._read_calls(str(kind))
            if scan.position > start:
                continue
            if kind == "close":
                yield from self._read_closer(hit)
            elif hit[0][0] in "`~" and (delimiter := (yield from scan.accept(_DELIMITER))):
                opened = self._delimiter
                yield from self._read_delimiter(delimiter[0])
                if self._looking_ahead and self._delimiter != opened:
                    return not self._delimiter
            else:
                out.write(scan.take(hit))
                if kind == "paragraph":
                    self._delimiter = ""
                    if self._looking_ahead:
                        return False
                elif kind == "line":
                    yield from self._read_unopened_call()

    def _read_beginning(self) -> Reader[None]:
        turn, scan = self._turn, self._turn.scan
        if turn.syntax.format.content and not self._wrapped and (yield from scan.accept(turn.syntax.content_open)):
            self._wrapped = True
            turn.out.begin(Text)
        while turn.tools and turn.takes_calls and (kind := (yield from self._unmarked_call_kind())):
            if not (yield from read_calls(turn, kind)):
                break

    def _unmarked_call_kind(self) -> Reader[str | None]:
        """The kind of call that may begin here with a tool's name, or with the rest of an opener."""
        scan, syntax = self._turn.scan, self._turn.syntax
        if syntax.may_begin_with_name and (yield from scan.begins(self._turn.tools)):
            return "bare" if syntax.opens_with_name else "guess"
        return "guess" if (yield from scan.peek(syntax.opener_ending)) else None

    def _read_unopened_call(self) -> Reader[None]:
        """At the start of a line, a tool's name may begin a call that lacks its opener."""
        turn = self._turn
        if turn.takes_calls and (yield from turn.scan.begins(turn.tools)):
            yield from self._read_calls("guess")

    def _read_calls(self, kind: str) -> Reader[None]:
        turn, scan = self._turn, self._turn.scan
        to_user = self._wrapped and turn.syntax.format.channels
        paragraph = turn.out.paragraph
        set_apart = to_user or paragraph.indented or paragraph.in_blockquote
        if not self._looking_ahead and (set_apart or self._delimiter or paragraph.closing_quote or kind == "guess"):
            with scan.recording() as start:
                if kind == "guess":
                    lookahead = turn.lookahead()
                    if not (yield from read_calls(lookahead, kind)):
                        return
                    set_apart |= Repair("foreign_call") in lookahead.out.events
                    scan.rewind(start)
                if (
                    (yield from self._skip_code())
                    or (paragraph.in_blockquote and (yield from _skip_quoted_line(scan)))
                    or (paragraph.closing_quote and (yield from self._skip_quotation(kind, paragraph)))
                    or (set_apart and (yield from self._skip_example(kind, paragraph)))
                ):
                    turn.out.write(scan.text_since(start))
                    return
        yield from read_calls(turn, kind)

    def _skip_code(self) -> Reader[bool]:
        """Moves to the end of the open code span or block, if it closes. Otherwise it is not code after all."""
        turn, scan, start = self._turn, self._turn.scan, self._turn.scan.position
        delimiter, in_block = self._delimiter, self._in_block
        if not delimiter:
            return False
        self._delimiter, self._in_block = "", False
        # Opening tags alone in backticks are settled at once. Read as a call, they would swallow the text after them.
        if not in_block and (quoted := (yield from scan.peek(_QUOTED_MARKERS))) and quoted["ticks"] == delimiter:
            scan.take(quoted)
            return True
        ahead = AnswerReader(turn.lookahead(), wrapped=False)
        ahead._delimiter, ahead._in_block, ahead._looking_ahead = delimiter, in_block, True
        closed = yield from ahead.read()
        if not scan.may_reread:
            turn.barrier = ahead._turn.barrier
        if not closed:
            self._blocks_close &= not in_block
            scan.rewind(start)
        return closed

    def _skip_quotation(self, kind: str, paragraph: Paragraph) -> Reader[bool]:
        """Moves past the calls that begin here, if the open quotation ends after them and in their paragraph."""
        turn, scan = self._turn, self._turn.scan
        start, lookahead = scan.position, turn.lookahead()
        if start < self._unquoted_until:
            return False
        yield from read_calls(lookahead, kind)
        if scan.position == start:  # A quoted call is often no valid one, since its own quotes are escaped.
            return self._is_broken_example(lookahead, paragraph.begins_quotation)
        yield from _prose_follows(lookahead)
        end = scan.position
        hit = yield from scan.until(_end_of_quotation(paragraph.closing_quote), len)
        closes = bool(hit and hit.lastgroup == "quote")
        self._unquoted_until = 0 if closes else scan.position
        scan.rewind(end if closes else start)
        return closes

    def _is_broken_example(self, lookahead: ParseState, set_apart: bool) -> bool:
        if is_example := set_apart and not lookahead.scan.ran_out:
            self._turn.barrier, self._turn.after_malformed = lookahead.barrier, lookahead.after_malformed
        return is_example

    def _skip_example(self, kind: str, paragraph: Paragraph) -> Reader[bool]:
        """Moves past the call that begins here, if prose follows it."""
        turn, scan = self._turn, self._turn.scan
        start, lookahead = scan.position, turn.lookahead()
        yield from read_calls(lookahead, kind)
        end = scan.position
        if end == start:  # An example is often no valid call, since it has placeholders.
            return self._is_broken_example(lookahead, paragraph.indented or paragraph.in_blockquote)
        if start >= self._verdict[0]:
            prose_follows = yield from _prose_follows(lookahead)
            self._verdict = scan.position, prose_follows
        scan.rewind(end if self._verdict[1] else start)
        return self._verdict[1]

    def _read_delimiter(self, delimiter: str) -> Reader[None]:
        """Opens or closes a code block or span."""
        out = self._turn.out
        is_fence = len(delimiter) >= 3 and out.indent is not None and self._blocks_close
        out.write(delimiter)
        line = (yield from self._turn.scan.peek(_REST_OF_LINE)) if is_fence else None
        if self._in_block:
            if line and delimiter.startswith(self._delimiter) and not line[0].strip():
                self._delimiter, self._in_block = "", False
        elif delimiter == self._delimiter:
            self._delimiter = ""
        elif line and not line[0].endswith("`"):  # With more backticks on its line, it opens a span.
            self._delimiter, self._in_block = delimiter, True
        elif not self._delimiter and delimiter[0] == "`":
            self._delimiter = delimiter

    def _read_closer(self, hit: Hit) -> Reader[None]:
        """The answer's closer counts unless its line goes on. If there was no opener, no text at all may follow."""
        turn, scan = self._turn, self._turn.scan
        closer = scan.take(hit)
        after = yield from scan.peek(turn.syntax.after_content)
        if not after or after.lastgroup != "text" or (self._wrapped and "\n" in after[1] and not self._in_block):
            if not self._wrapped:
                turn.out.repair("stray_closer")
            self._wrapped = False
            turn.out.skip_calls()
            yield from turn.skip_repeats(turn.syntax.content_close)
        else:
            turn.out.write(closer)

    def _is_message(self, start: Hit) -> Reader[bool]:
        """Whether a header follows the start of a message, which in some formats is as ordinary as `>>>`."""
        scan = self._turn.scan
        with scan.recording() as position:
            scan.take(start)
            header = yield from scan.peek(self._turn.syntax.header)
            scan.rewind(position)
        return header is not None and (header.lastgroup != "named" or header["name"] in self._turn.tools)


def _skip_quoted_line(scan: Scanner) -> Reader[bool]:
    """Moves to the end of the line, if the blockquote goes on after it. No real call has `>` before each line."""
    start = scan.position
    hit = yield from scan.until(_LINE_BREAK, len)
    if not hit or hit.lastgroup != "quoted":
        scan.rewind(start)
    return scan.position > start


@functools.cache
def _end_of_quotation(quote: str) -> Markers:
    return Markers(quote=[quote], paragraph=[BLANK_LINE])


def _prose_follows(lookahead: ParseState) -> Reader[bool]:
    """Moves past any further calls, and tells whether text comes next in this message."""
    scan = lookahead.scan
    while (hit := (yield from scan.peek(lookahead.syntax.after_call))) and hit.lastgroup in CALL_KINDS:
        start = scan.position
        yield from read_calls(lookahead, hit.lastgroup)
        if scan.position == start:  # A malformed call is no prose, and neither is the next message's header.
            return hit.lastgroup != "call" and not (hit.lastgroup == "bare" and lookahead.syntax.format.channels)
    return not hit
