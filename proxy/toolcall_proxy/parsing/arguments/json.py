"""Reads bodies in a bracket notation: JSON call objects, Python calls, and the arguments after a name."""

from typing import Literal

from toolcall_proxy.core.events import RepairKind
from toolcall_proxy.parsing.arguments.coercion import UntypedValue
from toolcall_proxy.parsing.arguments.literals import (
    AFTER_ITEM,
    AT_END,
    COLON,
    JSON,
    KEYWORDS,
    LINE_END,
    PYTHON_CALL,
    BareKeys,
    LiteralReader,
    Malformed,
    to_json,
    unescape,
)
from toolcall_proxy.parsing.arguments.raw_values import read_raw_value
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import Markers, Next
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner, Sink, discard
from toolcall_proxy.parsing.recovery.ambiguity import OpenValue

_LIST_OPEN = Next(open=["["])
_LIST_CLOSE = Next(close=["]"])
_OBJECT = Next(open=["{"])
_PYTHON_CALL = Next(call=[PYTHON_CALL])
_STRAY_IN_LIST = Next(brace=["}", ")"])
_SEPARATOR = Next(comma=[",", ";"])
_FENCE_OPEN = Next(fence=["```json", "```"])
_FENCE_CLOSE = Next(fence=["```"])

# What a key of a call object stands for. With "name_as_key" the key is the tool's name, and its value is the arguments.
_Role = Literal["name", "arguments", "name_as_key", "ignored"]


def read_bracketed(context: CallContext, form: CallForm, name: str | None, *, fenced: bool) -> Reader[None]:
    """Reads a body and the call's closer. `name` is None if the body holds the name, and may then hold many calls."""
    if fenced:  # A call in a code fence is checked before any of it is emitted.
        yield from context.scan.accept(_FENCE_OPEN)
        with context.scan.attempt(keep_ran_out=True):
            yield from _read_body(context.lookahead(), form, name, fenced=True)
        context.emitter.repair("fenced_call")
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
    """Reads calls that share one opener. The start of each call ends the previous call, and the last is left open."""
    scan = context.scan
    # Models that should write Python sometimes write JSON. If the opener is missing too, the JSON is only text.
    python = form.call.body == "python" and bool(form.repair or not (yield from scan.peek(_OBJECT)))
    read_call, next_call = (_read_python_call, _PYTHON_CALL) if python else (_read_call_object, _OBJECT)
    # Only the closing bracket tells a Python list with no marker from prose, so the rest of the list is checked before
    # its first call is completed.
    check_list_first = python and listed and context.bare
    yield from read_call(context, form)
    while True:
        while listed and (yield from scan.accept(_STRAY_IN_LIST)):
            context.emitter.repair("stray_closer")
        if form.is_bare_json and not listed and (yield from _accept_end_of_line(scan)):
            return  # Each line is judged by itself, since prose after a call makes its line an example.
        with scan.attempt(keep_ran_out=True) as attempt:
            separated = yield from scan.accept(_SEPARATOR)
            has_more = (listed and separated) or (yield from scan.peek(next_call))
            # A separator that ends the turn is dropped.
            if has_more or (not form.call.close and (yield from scan.peek(AT_END))):
                attempt.commit()
        if not has_more:
            return
        if listed and (yield from scan.peek(_LIST_CLOSE)):
            context.emitter.repair("trailing_comma")
            return
        if check_list_first:
            check_list_first, lookahead = False, context.lookahead()
            lookahead.bare = False
            with scan.attempt(keep_ran_out=True):
                yield from _read_calls(lookahead, form, listed=True)
                if not (yield from scan.peek(_LIST_CLOSE)):
                    raise Malformed
        context.end_call()
        context.bare &= not listed
        yield from read_call(context, form)


def _accept_end_of_line(scan: Scanner) -> Reader[bool]:
    """Whether the line ends here, or after a separator, which is then dropped."""
    with scan.attempt(keep_ran_out=True) as attempt:
        yield from scan.accept(_SEPARATOR)
        if (yield from scan.peek(LINE_END)):
            attempt.commit()
    return attempt.committed


def _read_python_call(context: CallContext, form: CallForm) -> Reader[None]:
    call = yield from context.scan.accept(_PYTHON_CALL)
    if not call or not (yield from context.scan.peek(KEYWORDS)):
        raise Malformed
    context.emitter.call.body = context.scan.position - 1
    yield from _read_members(context, form, call["name"], ")", KEYWORDS)


def _read_call_object(context: CallContext, form: CallForm, known_name: str | None = None) -> Reader[None]:
    """Reads a JSON object that holds a name and arguments, in either order.

    An unknown key makes the call malformed, since its value would be lost.
    """
    scan, start = context.scan, context.scan.position
    repairs: list[RepairKind] = []  # These are reported only if the object turns out to be a call.
    literals = LiteralReader(scan, JSON, discard, repairs.append)
    name, seen = known_name, set[_Role]()
    yield from literals.expect(_OBJECT)
    while (token := (yield from literals.expect(JSON.key))).lastgroup == "quote":
        key = unescape((yield from literals.quoted(token)))
        yield from literals.expect(COLON)
        role = _role_of(context, form, key)
        if role in seen:
            raise Malformed
        if role == "name":
            name = yield from _read_name(literals)
            # The arguments came before the name and were skipped, so the object is read again.
            if "arguments" in seen and not context.emitter.in_call:
                scan.rewind(start)
                yield from _read_call_object(context, form, name)
                return
            context.emitter.call.name = name
            if key != form.name_key:
                context.emitter.repair("standard_keys")
        elif role == "name_as_key":
            seen |= {"name", "arguments"}
            yield from _read_arguments(context, form, name := key)
        elif role == "arguments" and name is not None:
            yield from _read_arguments(context, form, name)
        else:
            yield from LiteralReader(scan, JSON, discard, discard).value()
        if role != "ignored":
            seen |= {role, "name_as_key"}
        token = yield from literals.expect(AFTER_ITEM)
        if token.lastgroup == "close":
            break
    if token["close"] != "}" or name is None:
        raise Malformed
    if not context.emitter.in_call:
        context.start_call(name)
    for repair in dict.fromkeys(repairs):
        context.emitter.repair(repair)


def _role_of(context: CallContext, form: CallForm, key: str) -> _Role:
    """Decides what a key of a call object stands for."""
    standard: _Role | None
    standard = "name" if key in (form.name_key, "name") else "arguments" if key in form.argument_keys else None
    if form.name_key is None and (not standard or context.offered(key)):
        return "name_as_key"
    if not standard and key not in form.other_keys:
        raise Malformed
    return standard or "ignored"


def _read_name(literals: LiteralReader) -> Reader[str]:
    token = yield from literals.expect(JSON.value)
    if token.lastgroup != "quote":
        raise Malformed
    return unescape((yield from literals.quoted(token)))


def _read_arguments(context: CallContext, form: CallForm, name: str) -> Reader[None]:
    """Starts the call and reads its arguments: an object, null, or an object encoded once more as a string."""
    literals = LiteralReader(context.scan, form.notation, discard, context.emitter.repair)
    context.emitter.call.name = name
    context.emitter.call.body = body = context.scan.position
    token = yield from literals.expect(form.notation.value)
    if token["open"] == "{":
        yield from _read_members(context, form, name, "}", form.notation.key)
    elif token["open"] == "(" and isinstance(form.notation, BareKeys):
        braced = yield from context.scan.accept(_OBJECT)
        yield from _read_members(context, form, name, "}" if braced else ")", form.notation.key)
        if braced and (yield from literals.expect(AFTER_ITEM))["close"] != ")":
            raise Malformed
        context.emitter.repair("loose_punctuation")
    elif token["word"] in ("null", "None"):
        context.start_call(name)
        if token["word"] == "None":
            context.emitter.repair("python_literal")
    elif token["quote"]:
        # An offered name followed by a string is certainly meant as a call.
        context.bare &= not context.offered(name)
        repairs: list[RepairKind] = []  # These belong to a call, so they are reported once the call has begun.
        literals.repair, literals.ambiguous = repairs.append, lambda *_: repairs.append("doubtful_value")
        decoded = to_json(unescape((yield from literals.quoted(token))).strip() or "{}", JSON, repairs.append)
        if not decoded or decoded[0] != "{":
            raise Malformed
        context.start_call(name)
        for repair in ("encoded_arguments", *repairs):
            if repair == "doubtful_value":
                context.emitter.ambiguous(body, context.scan.position)
            else:
                context.emitter.repair(repair)
        context.arguments.write_all(decoded)
    else:
        raise Malformed


def _read_members(context: CallContext, form: CallForm, name: str, closer: str, keys: Markers) -> Reader[None]:
    """Starts the call, and reads its top-level arguments up to and including the closing bracket."""
    context.start_call(name)
    scan, emitter, arguments = context.scan, context.emitter, context.arguments
    untyped = form.untyped and not form.has_tags

    def repair(kind: RepairKind) -> None:
        shape = arguments.shape
        if kind == "missing_quote" and shape.lists_keys and not shape.declares(emitter.call.arguments[-1].key):
            raise Malformed  # The key is more likely to be a part of the previous string.
        emitter.repair(kind)

    def read_raw(write: Sink, depth: int) -> Reader[object]:
        value = OpenValue(scan.position, scan.position, key="", level=depth - 1, may_be_string=True)
        return read_raw_value(context, form, value, write)

    def resolve_key(written: str, quoted: bool) -> str:
        key = arguments.key(written, quoted=quoted)
        literals.write = arguments.write
        return key

    def read_value(key: str) -> Reader[None]:
        span = emitter.begin_argument(key, scan.position)
        token = yield from literals.expect(literals.notation.value)
        if untyped and token["quote"]:
            value = UntypedValue(literals.write, arguments.member(key).expected)
            yield from literals.string(token["quote"], lambda piece: value.write(unescape(piece)), 1)
            context.close_value(value, owns_newline=True)
        else:
            yield from literals.value(1, token)
        span.end = scan.position

    literals = LiteralReader(scan, form.notation, arguments.write, repair, emitter.ambiguous, read_raw)
    return literals.members(closer, keys, read_value, resolve_key)
