"""Recovers calls whose opener is not the format's: it is garbled or missing, or it is another family's.

Each way of reading is first tried without output. It counts only if it gives whole calls of offered tools.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from toolcall_proxy.core.events import CallStart, Repair
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.parsing.arguments.body import read_call
from toolcall_proxy.parsing.arguments.literals import AT_END, Malformed
from toolcall_proxy.parsing.context import CallContext, ParseState
from toolcall_proxy.parsing.lexer.compiled_format import families, syntax_of
from toolcall_proxy.parsing.lexer.patterns import ANY_CLOSING_TAG, ANY_TAG, Next
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.recovery.headers import read_garbled_header, read_header

ReadCalls = Callable[[ParseState, str], Reader[bool]]

_NOT_WHOLE = {"malformed_call", "cut_call", "missing_call_closer", "dropped_noise"}
_TAG = Next(tag=[ANY_TAG])
_CLOSING_TAG = Next(tag=[ANY_CLOSING_TAG])


def recover_in_prose(context: CallContext, read_calls: ReadCalls) -> Reader[bool]:
    """Tries each way at a place in prose. The caller must check that only calls follow another family's."""
    if (yield from _recover_own(context, closes_group=True)):
        return True
    return context.begins_line and (
        (yield from _read_foreign(context, read_calls))
        or (yield from _attempt(context, partial(_read_foreign_in_any_tag, read_calls)))
    )


def recover_in_tags(context: CallContext, read_calls: ReadCalls) -> Reader[bool]:
    """Tries each way where a header should follow one of the format's own openers."""
    if context.turn.foreign:
        return False
    if (
        (yield from _recover_own(context, closes_group=False))
        or (yield from _read_foreign(context, read_calls))
        or (yield from _attempt(context, partial(_read_foreign_in_own_tag, read_calls)))
    ):
        return True
    if context.after_last_call > context.opening or context.scan.position == context.opening:
        return False
    context.scan.rewind(context.opening)  # The other family may have the same wrapper as this one.
    return (yield from _read_foreign(context, read_calls))


def _attempt(context: CallContext, read: Callable[[CallContext], Reader[None]]) -> Reader[bool]:
    scan, lookahead = context.scan, context.lookahead()
    if not scan.may_reread:
        return False
    start, ran_out = scan.position, scan.ran_out
    try:
        yield from read(lookahead)
        whole = _are_whole_calls(lookahead)
    except Malformed:
        whole = False
    length = scan.position - start
    scan.rewind(start)
    scan.ran_out = ran_out
    if whole:
        scan.reread -= length  # Only failed attempts can repeat without progress.
        yield from read(context)
        context.after_last_call = scan.position
    return whole


def _are_whole_calls(lookahead: CallContext) -> bool:
    events = lookahead.out.events
    offered = all(event.name in lookahead.turn.tools for event in events if isinstance(event, CallStart))
    repairs = {event.kind for event in events if isinstance(event, Repair)}
    return lookahead.out.calls > 0 and offered and repairs.isdisjoint(_NOT_WHOLE)


def _recover_own(context: CallContext, *, closes_group: bool) -> Reader[bool]:
    if context.syntax.format.channels:  # Its closers end the turn and are often withheld, so they prove nothing.
        return False
    if context.syntax.format.group and (yield from _attempt(context, _read_renamed_group)):
        return True
    found = yield from _attempt(context, _read_garbled_call)
    if found and closes_group:
        yield from context.close_group()
    return found


def _read_renamed_group(context: CallContext) -> Reader[None]:
    """Reads sound calls in a section or wrapper of any name."""
    scan, syntax = context.scan, context.syntax
    if not (yield from scan.accept(syntax.any_group_open)):
        raise Malformed
    while (yield from scan.peek(syntax.call_header)):
        context.begin_header()
        if not (header := (yield from read_header(context, syntax.call_open))):
            raise Malformed
        yield from read_call(context, header)
    if not (yield from scan.accept(syntax.any_group_close)):
        raise Malformed
    context.out.repair("sibling_section")


def _read_garbled_call(context: CallContext) -> Reader[None]:
    if not (header := (yield from read_garbled_header(context))):
        raise Malformed
    context.out.repair("garbled_opener")
    start = context.scan.position
    yield from read_call(context, header)
    if context.scan.text_since(start).endswith("`"):  # A fence may close a call, but it is too common to prove one.
        raise Malformed


def _read_foreign(context: CallContext, read_calls: ReadCalls) -> Reader[bool]:
    """Reads by the first other format that finds whole calls here."""
    opener = yield from context.scan.peek(families().opener)
    for format in families().beginning_with(opener) if opener else ():
        differs = format.call != context.syntax.format.call or format.group != context.syntax.format.group
        if differs and (yield from _attempt(context, partial(_read_as, format, read_calls))):
            return True
    return False


def _read_as(format: Format, read_calls: ReadCalls, context: CallContext) -> Reader[None]:
    context.out.repair("foreign_call")
    if not (yield from read_calls(replace(context.turn, syntax=syntax_of(format, calls=True), foreign=True), "bare")):
        raise Malformed


def _read_foreign_in_own_tag(read_calls: ReadCalls, context: CallContext) -> Reader[None]:
    scan, syntax = context.scan, context.syntax
    if not (yield from scan.accept(syntax.call_tag)):
        raise Malformed
    while (yield from _read_foreign(context, read_calls)):
        pass
    closed = (yield from scan.accept(syntax.call_close)) or not syntax.format.call[0].close
    if not (closed or (yield from scan.peek(AT_END))):
        raise Malformed


def _read_foreign_in_any_tag(read_calls: ReadCalls, context: CallContext) -> Reader[None]:
    if not (yield from context.scan.accept(_TAG)):
        raise Malformed
    while (yield from _read_foreign(context, read_calls)):
        pass
    if not (yield from context.scan.accept(_CLOSING_TAG)):
        raise Malformed
