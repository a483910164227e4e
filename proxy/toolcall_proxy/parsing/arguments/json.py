"""Reads bodies in a bracket notation: JSON call objects, Python calls, and the arguments after a name."""

from toolcall_proxy.core.events import RepairKind
from toolcall_proxy.parsing.arguments.coercion import Value
from toolcall_proxy.parsing.arguments.literals import (
    AFTER_ITEM,
    AT_END,
    COLON,
    JSON,
    KEYWORDS,
    PYTHON_CALL,
    BareKeys,
    Literals,
    Malformed,
    to_json,
    unescape,
)
from toolcall_proxy.parsing.arguments.raw_values import read_raw_value
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Markers, Next, single_characters
from toolcall_proxy.parsing.lexer.scanner import Reader, Sink
from toolcall_proxy.parsing.recovery.ambiguity import OpenValue

_LIST_OPEN = Next(open=["["])
_LIST_CLOSE = single_characters(close=["]"])
_OBJECT = single_characters(open=["{"])
_PYTHON_CALL = Next(call=[PYTHON_CALL])
_STRAY_IN_LIST = Next(brace=["}", ")"])
_SEPARATOR = Next(comma=[",", ";"])
_FENCE_OPEN = Next(fence=["```json", "```"])
_FENCE_CLOSE = Next(fence=["```"])


def read_bracketed(context: CallContext, form: CallForm, name: str | None, *, fenced: bool) -> Reader[None]:
    if fenced:  # The call is checked before any of it is sent.
        yield from context.scan.accept(_FENCE_OPEN)
        start = context.scan.position
        yield from _read_body(context.lookahead(), form, name, fenced=True)
        context.scan.rewind(start)
        context.out.repair("fenced_call")
    yield from _read_body(context, form, name, fenced=fenced)


def _read_body(context: CallContext, form: CallForm, name: str | None, *, fenced: bool) -> Reader[None]:
    scan = context.scan
    listed = name is None and bool((yield from scan.accept(_LIST_OPEN)))
    if name is None:
        yield from _read_calls(context, form, listed=listed)
    else:
        yield from _read_arguments(context, form, name)
    if (
        listed
        and not (yield from scan.accept(_LIST_CLOSE))
        and (scan.cut or not (yield from scan.peek(form.after_value)))
    ):
        raise Malformed
    if fenced and not (yield from scan.accept(_FENCE_CLOSE)):
        raise Malformed
    yield from context.close_call(form)


def _read_calls(context: CallContext, form: CallForm, *, listed: bool) -> Reader[None]:
    """Reads calls that share one opener. Each is ended by the start of the next, and the last is left open."""
    scan = context.scan
    # Models that should write Python sometimes write JSON. If the opener is missing too, that is text.
    python = form.call.body == "python" and bool(form.slip or not (yield from scan.peek(_OBJECT)))
    read_call, next_call = (_read_python_call, _PYTHON_CALL) if python else (_read_call_object, _OBJECT)
    # Only its closing bracket tells an unmarked Python list from prose, so all its calls are checked first.
    together = python and listed and context.bare
    yield from read_call(context, form)
    while True:
        while listed and (yield from scan.accept(_STRAY_IN_LIST)):
            context.out.repair("stray_closer")
        before = scan.position
        separated = yield from scan.accept(_SEPARATOR)
        if not (listed and separated) and not (yield from scan.peek(next_call)):
            if form.call.close or not (yield from scan.peek(AT_END)):  # A separator that ends the turn is dropped.
                scan.rewind(before)
            return
        if listed and (yield from scan.peek(_LIST_CLOSE)):
            context.out.repair("trailing_comma")
            return
        if together:
            together, rest, lookahead = False, scan.position, context.lookahead()
            lookahead.bare = False
            yield from _read_calls(lookahead, form, listed=True)
            if not (yield from scan.peek(_LIST_CLOSE)):
                raise Malformed
            scan.rewind(rest)
        context.end_call()
        context.bare &= not listed
        yield from read_call(context, form)


def _read_python_call(context: CallContext, form: CallForm) -> Reader[None]:
    call = yield from context.scan.accept(_PYTHON_CALL)
    if not call or not (yield from context.scan.peek(KEYWORDS)):
        raise Malformed
    context.out.call.body = context.scan.position - 1
    yield from _read_members(context, form, call["name"], ")", KEYWORDS)


def _read_call_object(context: CallContext, form: CallForm, known_name: str | None = None) -> Reader[None]:
    """Reads an object of name and arguments, in either order. Another key would be lost, so it is malformed."""
    scan, start = context.scan, context.scan.position
    repairs: list[RepairKind] = []  # They are reported only if the object turns out to be a call.
    skipping = Literals(scan, JSON, lambda _: None, repairs.append)
    name, seen = known_name, set[str]()
    yield from skipping.expect(_OBJECT)
    while (token := (yield from skipping.expect(JSON.key))).lastgroup == "quote":
        key = unescape((yield from skipping.quoted(token)))
        yield from skipping.expect(COLON)
        role = _role(context, form, key)
        if role in seen:
            raise Malformed
        if role == "name":
            name = yield from _read_name(skipping)
            if "arguments" in seen and not context.out.in_call:  # They came before the name, and were skipped.
                scan.rewind(start)
                yield from _read_call_object(context, form, name)
                return
            context.out.call.name = name
            if key != form.name_key:
                context.out.repair("standard_keys")
        elif role == "both":
            seen |= {"name", "arguments"}
            yield from _read_arguments(context, form, name := key)
        elif role == "arguments" and name is not None:
            yield from _read_arguments(context, form, name)
        else:
            yield from Literals(scan, JSON, lambda _: None, lambda _: None).value()
        seen |= {role, "both"} if role != "other" else set()
        token = yield from skipping.expect(AFTER_ITEM)
        if token.lastgroup == "close":
            break
    if token["close"] != "}" or name is None:
        raise Malformed
    if not context.out.in_call:
        context.start_call(name)
    for repair in dict.fromkeys(repairs):
        context.out.repair(repair)


def _role(context: CallContext, form: CallForm, key: str) -> str:
    """What a call object's key holds: the name, the arguments, both (the name is the key), or nothing that matters."""
    standard = "name" if key in (form.name_key, "name") else "arguments" if key in form.argument_keys else None
    if form.name_key is None and (not standard or context.offered(key)):
        return "both"
    if not standard and key not in form.other_keys:
        raise Malformed
    return standard or "other"


def _read_name(literals: Literals) -> Reader[str]:
    token = yield from literals.expect(JSON.value)
    if token.lastgroup != "quote":
        raise Malformed
    return unescape((yield from literals.quoted(token)))


def _read_arguments(context: CallContext, form: CallForm, name: str) -> Reader[None]:
    """Starts the call and reads its arguments: an object, null, or an object encoded once more as a string."""
    literals = Literals(context.scan, form.notation, lambda _: None, context.out.repair)
    context.out.call.name = name
    context.out.call.body = body = context.scan.position
    token = yield from literals.expect(form.notation.value)
    if token["open"] == "{":
        yield from _read_members(context, form, name, "}", form.notation.key)
    elif token["open"] == "(" and isinstance(form.notation, BareKeys):
        braced = yield from context.scan.accept(_OBJECT)
        yield from _read_members(context, form, name, "}" if braced else ")", form.notation.key)
        if braced and (yield from literals.expect(AFTER_ITEM))["close"] != ")":
            raise Malformed
        context.out.repair("loose_punctuation")
    elif token["word"] in ("null", "None"):
        context.start_call(name)
        if token["word"] == "None":
            context.out.repair("python_literal")
    elif token["quote"]:
        context.bare &= not context.offered(name)  # An offered name and a string are surely meant as a call.
        repairs: list[RepairKind] = []  # They are reported once the call has begun, since they belong to a call.
        literals.repair, literals.ambiguous = repairs.append, lambda *_: repairs.append("doubtful_value")
        decoded = to_json(unescape((yield from literals.quoted(token))).strip() or "{}", JSON, repairs.append)
        if not decoded or decoded[0] != "{":
            raise Malformed
        context.start_call(name)
        for repair in ("encoded_arguments", *repairs):
            if repair == "doubtful_value":
                context.out.ambiguous(body, context.scan.position)
            else:
                context.out.repair(repair)
        context.arguments.write_whole(decoded)
    else:
        raise Malformed


def _read_members(context: CallContext, form: CallForm, name: str, closer: str, keys: Markers) -> Reader[None]:
    context.start_call(name)
    scan, out, arguments = context.scan, context.out, context.arguments
    untyped = form.untyped and not form.tags

    def repair(kind: RepairKind) -> None:
        shape = arguments.shape
        if kind == "missing_quote" and shape.lists_keys and not shape.declares(out.call.arguments[-1].key):
            raise Malformed  # The key is more likely a part of the string before it.
        out.repair(kind)

    def read_raw(write: Sink, depth: int) -> Reader[object]:
        return read_raw_value(context, form, OpenValue(scan.position, scan.position, "", depth - 1, True), write)

    def meant(written: str, quoted: bool) -> str:
        key = arguments.key(written, quoted=quoted)
        literals.write = arguments.write
        return key

    def read_value(key: str) -> Reader[None]:
        span = out.begin_argument(key, scan.position)
        token = yield from literals.expect(literals.notation.value)
        if untyped and token["quote"]:
            value = Value(literals.write, arguments.member(key).expected)
            yield from literals.string(token["quote"], lambda piece: value.write(unescape(piece)), 1)
            context.close_value(value, owns_newline=True)
        else:
            yield from literals.value(1, token)
        span.end = scan.position

    literals = Literals(scan, form.notation, arguments.write, repair, out.ambiguous, read_raw)
    return literals.members(closer, keys, read_value, meant)
