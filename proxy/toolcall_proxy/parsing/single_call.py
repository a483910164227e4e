"""Reads one call: its header as the format spells it, and then its body, with the reader that suits the body.

Headers that are spelled in any other way are left to `recovery.openers`.
"""

import contextlib
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from toolcall_proxy.core.events import Arguments
from toolcall_proxy.parsing.arguments.json import read_bracketed
from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.arguments.xml import read_elements, read_tagged
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Hit, Markers
from toolcall_proxy.parsing.lexer.scanner import Reader


class Header(NamedTuple):
    """The part of a call before its arguments."""

    form: CallForm
    name: str | None  # This is None if the body holds the name.
    body: Hit | None  # The marker that begins the body, still unread.
    regular: bool = True  # The header was spelled as the format spells it.


def read_header(context: CallContext, openers: Markers) -> Reader[Header | None]:
    """Reads a header as the format spells it. Returns None if none of the openers comes next."""
    if not (opener := (yield from context.scan.accept(openers))):
        return None
    context.damaged_bars = context.damaged_bars or opener["damaged"]
    form = context.compiled.forms[str(opener.lastgroup)]
    name = context.name_in(opener, "name").rstrip() if form.call.named else None
    return Header(form, name, (yield from peek_body(context, form, name)))


def is_well_formed(context: CallContext, header: Header | None) -> bool:
    """Whether a header needs no error recovery, because a body follows it and any name in it is an offered tool's."""
    return bool(header and header.body and (header.name is None or context.offered(header.name)))


def peek_body(context: CallContext, form: CallForm, name: str | None) -> Reader[Hit | None]:
    """Returns the marker that begins the call's body, if one comes next, and leaves it unread."""
    if hit := (yield from context.scan.peek(form.body)):
        header = form.call.body == "elements" and (yield from context.scan.peek(context.compiled.call_header))
        return None if header else hit  # The next call's header has the same shape as an element's opener.
    hit = (yield from context.scan.peek(form.damaged_argument)) if name else None
    return hit if hit and name and context.shape_of(name).declares(hit["key"]) else None


def read_call(context: CallContext, header: Header) -> Reader[None]:
    """Reads the rest of a call after its header, up to and including its closer."""
    form, name, body, regular = header
    holds_json = form.has_tags and body and body.lastgroup in ("bracket", "fence")
    context.emitter.call.syntax = replace(form.call, body="json") if holds_json else form.call
    context.branch = None
    if name and form.untyped and not holds_json and context.shape_of(name).has_branches:
        context.branch = context.shape_of(name).branch_for((yield from _arguments_ahead(context, header)))
    yield from _read_body(context, header)
    if repair := "json_body" if holds_json else form.repair:
        context.emitter.repair(repair)
    if not regular:
        context.emitter.repair("irregular_header")


def _read_body(context: CallContext, header: Header) -> Reader[None]:
    form, name, body, _ = header
    kind = body and body.lastgroup
    if name and body and kind in ("argument", "damaged_argument"):
        return (read_tagged if form.call.body == "tagged" else read_elements)(context, form, name, body)
    if name and kind not in ("bracket", "fence"):
        return _read_without_body(context, form, name)
    return read_bracketed(context, form, name, fenced=kind == "fence")


def _read_without_body(context: CallContext, form: CallForm, name: str) -> Reader[None]:
    """Reads a call in which no object or tag follows the name.

    It has no arguments, unless they are written as `null` or encoded as a string.
    """
    if form.has_tags or (yield from context.scan.peek(form.after_value)):
        yield from context.empty_call(form, name)
    else:
        yield from read_bracketed(context, form, name, fenced=False)


def _arguments_ahead(context: CallContext, header: Header) -> Reader[dict[str, object]]:
    """Reads the call without emitting it, because the key that selects a union's branch may come last."""
    lookahead = context.lookahead()
    arguments: dict[str, object] = {}
    with context.scan.attempt(), contextlib.suppress(Malformed, msgspec.DecodeError, RecursionError):
        yield from _read_body(lookahead, header)
        text = "".join(event.text for event in lookahead.emitter.events if type(event) is Arguments)
        arguments = msgspec.json.decode(text)
    context.scan.ran_out = False
    return arguments
