"""Reads reasoning, and decides whether a call in it is real or only a part of the model's thinking.

A call inside reasoning is real only if nothing but more calls, and at most the reasoning's closer, follows it.
"""

import functools

from toolcall_proxy.core.events import Reasoning, Text
from toolcall_proxy.parsing.arguments.literals import AT_END
from toolcall_proxy.parsing.context import ParseState
from toolcall_proxy.parsing.lexer.compiled_format import ANY_REASONING, call_lead_of
from toolcall_proxy.parsing.lexer.patterns import Markers, Pattern
from toolcall_proxy.parsing.lexer.scanner import Reader, discard
from toolcall_proxy.parsing.tool_calls import read_calls

_MAX_OPENERS = 8


def read_reasoning_opener(turn: ParseState, *, opened: bool) -> Reader[str | None]:
    """Reads any reasoning openers at the start of a turn. `opened` says that the prompt already ends in an opener.

    Returns the `pair` to pass to `read_reasoning`, or None if the turn does not begin with reasoning.
    """
    scan, compiled = turn.scan, turn.compiled
    kinds: list[str] = []
    hit = yield from scan.peek(compiled.reasoning_open)
    if not hit:
        return ANY_REASONING if opened else None
    with scan.recording() as start:
        while hit and hit.lastgroup != "unopened_closer" and len(kinds) < _MAX_OPENERS:
            scan.take(hit)
            kinds.append(str(hit.lastgroup))
            if (
                hit.lastgroup != "partial_opener"
            ):  # Reasoning begins at once, so that its opener counts as a reasoning token.
                turn.emitter.begin(Reasoning)
            hit = yield from scan.peek(compiled.reasoning_open)
        complete_openers = [kind for kind in kinds if kind != "partial_opener"]
        if kinds and not complete_openers and not opened:  # A partial opener counts only if a closer follows.
            with scan.attempt():
                closer = yield from scan.until(compiled.any_reasoning_close, discard)
            if not closer:
                scan.rewind(start)
                return None
    if len(kinds) > 1 or kinds == ["partial_opener"]:
        turn.emitter.repair("damaged_reasoning_opener")
    return complete_openers[-1] if complete_openers and not opened else ANY_REASONING


def read_reasoning(turn: ParseState, pair: str = ANY_REASONING) -> Reader[None]:
    """Reads one block of reasoning, and any real calls that end it.

    `pair` is a key of `CompiledFormat.in_reasoning`, and selects the closers that end the block.
    """
    scan, emitter, compiled = turn.scan, turn.emitter, turn.compiled
    emitter.begin(Reasoning)
    emitter.reasoning_spans.append((first := scan.position, None))
    # Once the reasoning has quoted the answer's opener, the answer's closer is taken for a quotation too.
    quoting = False
    while hit := (yield from scan.until(compiled.in_reasoning[pair], emitter.write)):
        if hit.lastgroup == "close" and not (yield from _in_code_span(turn)):
            break
        quoting |= hit.lastgroup == "answer_opener"
        with scan.recording() as start:
            if hit.lastgroup == "answer_closer" and not quoting:
                scan.take(hit)
                if (yield from _only_calls_follow(turn)):
                    scan.rewind(start + len(hit[0]))
                    emitter.repair("stray_closer")
                    break
            elif turn.call_lead_at(hit) and (yield from _only_calls_follow(turn)):
                scan.rewind(start)
                emitter.repair("call_in_reasoning")
                break
            emitter.write(scan.text_since(start) or scan.take(hit))
    emitter.reasoning_spans[-1] = first, scan.position
    emitter.begin(Text)
    # The lookahead for an unfinished call in the reasoning may have run on into the answer, where calls must be allowed
    # again.
    turn.no_calls_before, turn.after_malformed = 0, False
    if hit and hit.lastgroup != "close":
        while lead := call_lead_of((yield from scan.peek(compiled.after_call_in_reasoning))):
            if not (yield from read_calls(turn, lead)):
                break
    if not compiled.format.channels and (yield from scan.accept(compiled.reasoning_close)):
        yield from turn.skip_repeats(compiled.reasoning_close)


def _in_code_span(turn: ParseState) -> Reader[bool]:
    """Whether the marker that comes next stands in a code span which opens and closes on this line."""
    backticks = turn.emitter.paragraph.code_span
    return bool(backticks and (yield from turn.scan.peek(_rest_of_span(backticks))))


@functools.cache
def _rest_of_span(backticks: str) -> Markers:
    """Backticks between a space and a word do not count, since they more likely open a span of the answer."""
    closer = f"{backticks}(?!`)"
    return Markers(span=[Pattern(rf"(?:[^`\n]|(?!{closer})`{{1,64}}+){{0,300}}+(?!(?<= )`++\w){closer}")])


def _only_calls_follow(turn: ParseState) -> Reader[bool]:
    """Whether the turn ends after calls, and at most the reasoning's closer.

    If it does not, the scanner is left after the calls that belong to the reasoning.
    """
    scan, compiled, lookahead = turn.scan, turn.compiled, turn.lookahead()
    in_message = False  # The last call had a message header of its own.
    while (hit := (yield from scan.peek(compiled.after_call_in_reasoning))) and (lead := call_lead_of(hit)):
        start = scan.position
        header = (yield from scan.peek(compiled.message_header)) if compiled.format.channels else None
        in_message = bool(header and header.lastgroup == "call")
        well_formed = yield from read_calls(lookahead, lead)
        end = scan.position
        # If the call holds the reasoning's closer and then an opener, an unfinished call has run on into a real call.
        if well_formed and compiled.closer_then_opener.search(scan.text_since(start)):
            well_formed, lookahead.no_calls_before = False, end
            scan.rewind(start)
        if not well_formed:
            turn.no_calls_before, turn.after_malformed = lookahead.no_calls_before, lookahead.after_malformed
            return False
    if not hit or hit.lastgroup == "end":
        return bool(hit)
    with scan.attempt():
        scan.take(hit)
        while in_message and (hit := (yield from scan.peek(compiled.message_header))):
            if hit.lastgroup == "call":  # The next message is another call.
                return True
            if hit.lastgroup not in ("close", "message_start"):
                break
            scan.take(hit)
        return bool((yield from scan.peek(AT_END)))
