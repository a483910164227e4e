"""Reads reasoning, and decides whether a call in it is real or only a draft."""

from toolcall_proxy.core.events import Reasoning, Text
from toolcall_proxy.parsing.arguments.literals import AT_END
from toolcall_proxy.parsing.context import CALL_KINDS, ParseState
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.tool_calls import read_calls

_MAX_OPENERS = 8


def read_opener(turn: ParseState, *, opened: bool) -> Reader[str | None]:
    """Which kind of reasoning the turn begins with, if any. `opened` says that the prompt holds an opener."""
    scan, syntax = turn.scan, turn.syntax
    kinds: list[str] = []
    hit = yield from scan.peek(syntax.reasoning_open)
    if not hit:
        return "any" if opened else None
    with scan.recording() as start:
        while hit and hit.lastgroup != "stray" and len(kinds) < _MAX_OPENERS:
            scan.take(hit)
            kinds.append(str(hit.lastgroup))
            if hit.lastgroup != "half":  # Reasoning begins at once, so that its opener counts as a reasoning token.
                turn.out.begin(Reasoning)
            hit = yield from scan.peek(syntax.reasoning_open)
        whole = [kind for kind in kinds if kind != "half"]
        if kinds and not whole and not opened:  # Half an opener counts only if the closer comes.
            end = scan.position
            closer = yield from scan.until(syntax.any_reasoning_close, lambda _: None)
            scan.rewind(end if closer else start)
            if not closer:
                return None
    if len(kinds) > 1 or kinds == ["half"]:
        turn.out.repair("damaged_reasoning_opener")
    return whole[-1] if whole and not opened else "any"


def read_reasoning(turn: ParseState, kind: str = "any") -> Reader[None]:
    scan, out, syntax = turn.scan, turn.out, turn.syntax
    out.begin(Reasoning)
    out.reasoning_spans.append((first := scan.position, None))
    quoting = False  # The reasoning quotes the answer's opener, so the answer's closer is a quotation too.
    while (hit := (yield from scan.until(syntax.in_reasoning[kind], out.write))) and hit.lastgroup != "close":
        quoting |= hit.lastgroup == "answer"
        with scan.recording() as start:
            if hit.lastgroup == "answered" and not quoting:
                scan.take(hit)
                if (yield from _only_calls_follow(turn)):
                    scan.rewind(start + len(hit[0]))
                    out.repair("stray_closer")
                    break
            elif turn.may_open(hit) and (yield from _only_calls_follow(turn)):
                scan.rewind(start)
                out.repair("call_in_reasoning")
                break
            out.write(scan.text_since(start) or scan.take(hit))
    out.reasoning_spans[-1] = first, scan.position
    out.begin(Text)
    turn.barrier, turn.after_malformed = 0, False  # An unfinished draft may have run on into the answer.
    if hit and hit.lastgroup != "close":
        while (hit := (yield from scan.peek(syntax.after_draft))) and hit.lastgroup in CALL_KINDS:
            if not (yield from read_calls(turn, hit.lastgroup)):
                break
    if not syntax.format.channels and (yield from scan.accept(syntax.reasoning_close)):
        yield from turn.skip_repeats(syntax.reasoning_close)


def _only_calls_follow(turn: ParseState) -> Reader[bool]:
    """Whether the turn ends after calls and at most the reasoning's closer. If not, the scanner is past the drafts."""
    scan, syntax, lookahead = turn.scan, turn.syntax, turn.lookahead()
    in_message = False  # The last call had a message header of its own.
    while (hit := (yield from scan.peek(syntax.after_draft))) and hit.lastgroup in CALL_KINDS:
        start = scan.position
        header = (yield from scan.peek(syntax.header)) if syntax.format.channels else None
        in_message = bool(header and header.lastgroup == "call")
        sound = yield from read_calls(lookahead, hit.lastgroup)
        end = scan.position
        if sound and syntax.reopened.search(scan.text_since(start)):  # An unfinished draft ran into a real call.
            sound, lookahead.barrier = False, end
            scan.rewind(start)
        if not sound:
            turn.barrier, turn.after_malformed = lookahead.barrier, lookahead.after_malformed
            return False
    if not hit or hit.lastgroup == "end":
        return bool(hit)
    end = scan.position
    scan.take(hit)
    while in_message and (hit := (yield from scan.peek(syntax.header))) and hit.lastgroup in ("close", "start"):
        scan.take(hit)
    ends = (in_message and hit and hit.lastgroup == "call") or (yield from scan.peek(AT_END))
    scan.rewind(end)
    return bool(ends)
