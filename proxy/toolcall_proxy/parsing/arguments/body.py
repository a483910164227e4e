"""Reads one call after its header, with the reader that suits its body."""

import contextlib

import msgspec
from msgspec.structs import replace

from toolcall_proxy.core.events import Arguments
from toolcall_proxy.parsing.arguments.json import read_bracketed
from toolcall_proxy.parsing.arguments.literals import Malformed
from toolcall_proxy.parsing.arguments.xml import read_elements, read_tagged
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.recovery.headers import Header


def read_call(context: CallContext, header: Header) -> Reader[None]:
    form, name, body, regular = header
    holds_json = form.tags and body and body.lastgroup in ("bracket", "fence")
    context.out.call.syntax = replace(form.call, body="json") if holds_json else form.call
    context.branch = None
    if name and form.untyped and not holds_json and context.shape_of(name).has_branches:
        context.branch = context.shape_of(name).branch_for((yield from _arguments_ahead(context, header)))
    yield from _read_body(context, header)
    if slip := "json_body" if holds_json else form.slip:
        context.out.repair(slip)
    if not regular:
        context.out.repair("irregular_header")


def _read_body(context: CallContext, header: Header) -> Reader[None]:
    form, name, body, _ = header
    kind = body and body.lastgroup
    if name and body and kind in ("argument", "keyless"):
        return (read_tagged if form.call.body == "tagged" else read_elements)(context, form, name, body)
    if name and kind not in ("bracket", "fence"):
        return _read_without_body(context, form, name)
    return read_bracketed(context, form, name, fenced=kind == "fence")


def _read_without_body(context: CallContext, form: CallForm, name: str) -> Reader[None]:
    """The call has no arguments, unless they are `null` or encoded as a string."""
    if form.tags or (yield from context.scan.peek(form.after_value)):
        yield from context.empty_call(form, name)
    else:
        yield from read_bracketed(context, form, name, fenced=False)


def _arguments_ahead(context: CallContext, header: Header) -> Reader[dict[str, object]]:
    """Reads the call without output, because the key that selects a union's branch may come last."""
    start, lookahead = context.scan.position, context.lookahead()
    arguments: dict[str, object] = {}
    with contextlib.suppress(Malformed, msgspec.DecodeError, RecursionError):
        yield from _read_body(lookahead, header)
        arguments = msgspec.json.decode("".join(one.text for one in lookahead.out.events if type(one) is Arguments))
    context.scan.rewind(start)
    context.scan.ran_out = False
    return arguments
