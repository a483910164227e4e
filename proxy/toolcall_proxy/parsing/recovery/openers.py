"""Recovers calls that do not begin as the format spells it.

The cases, from the mildest to the most severe:

- An irregular header lacks or repeats some of its own tokens (`repair_header`, `read_irregular_message_header`).
- The opener is garbled or missing, or the section has another name (`recover_in_prose`, `recover_in_tags`).
- The call is written in another built-in format (the same two functions).

In the last two cases each interpretation is first tried without emitting events, and counts only if it gives complete
calls of offered tools. If nothing works, `name_after_marker` tells a malformed call from prose that mentions a marker.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from toolcall_proxy.core.events import CallStart, Repair
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.parsing.arguments.literals import AT_END, Malformed
from toolcall_proxy.parsing.context import CallContext, ParseState
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.compiled_format import CallLead, builtin_call_tags, call_tags, compile_format
from toolcall_proxy.parsing.lexer.patterns import (
    ANY_CLOSING_TAG,
    ANY_TAG,
    NAME,
    Hit,
    Markers,
    Next,
    Pattern,
    with_any_bars,
)
from toolcall_proxy.parsing.lexer.scanner import Reader
from toolcall_proxy.parsing.single_call import Header, is_well_formed, peek_body, read_call, read_header

# The type of `tool_calls.read_calls`, which is passed in because that module imports this one.
ReadCalls = Callable[[ParseState, CallLead], Reader[bool]]

_SIGNS_OF_INCOMPLETE_CALLS = {"malformed_call", "cut_call", "missing_call_closer", "dropped_noise"}
_MAX_HEADER_TOKENS = 48
_EVIDENCE = ("fixtures", "template", "example")  # The values of `Format.checked`, strongest first.
_WORD = Next(word=[Pattern(r"\w{3,64}+")])
_NAME = Next(word=[Pattern(NAME + "+")])
_TAG = Next(tag=[ANY_TAG])
_CLOSING_TAG = Next(tag=[ANY_CLOSING_TAG])
_TEXT_AHEAD = Markers(text=[Pattern(r"[\s\S]{0,300}+")])
_WORD_OR_PAUSE = re.compile(r"""\w+|(?<!["'\d])[,.;!?]\s""")
_MORE_WORDS = re.compile(r"\w| +\w")


def repair_header(context: CallContext, start: int) -> Reader[Header | None]:
    """Reads the text from `start` again as an irregular header, in each form. If none fits, the scanner stays put."""
    with context.scan.attempt(keep_ran_out=True) as attempt:
        for form in context.compiled.forms.values():
            context.scan.rewind(start)
            if header := (yield from _read_irregular_header(context, form)):
                attempt.commit()
                return header
    return None


def read_irregular_message_header(turn: ParseState) -> Reader[str | None]:
    """Reads a channel format's header that lacks or repeats tokens, and returns "reasoning" or "content".

    If the header names more than one kind of message, the last kind counts.
    """
    scan, compiled, kind = turn.scan, turn.compiled, None
    with scan.attempt() as attempt:
        for _ in range(_MAX_HEADER_TOKENS):
            hit = yield from scan.accept(compiled.message_header_token)
            if not hit or hit["token"] in turn.tools:
                break
            kind = compiled.message_kinds.get(hit["token"], kind)
            if hit["token"] == compiled.message_header_end:
                if not kind:
                    break
                attempt.commit()
                turn.emitter.repair("irregular_header")
                return kind
    return None


def recover_in_prose(context: CallContext, read_calls: ReadCalls) -> Reader[bool]:
    """Tries each kind of recovery at a suspected opener in prose, and returns whether calls were read.

    For a call in another format, the caller must check that nothing but calls follows it.
    """
    if (yield from _recover_own_format(context, closes_group=True)):
        return True
    return context.begins_line and (
        (yield from _read_other_format(context, read_calls))
        or (yield from _read_if_complete(context, partial(_read_other_format_in_any_tag, read_calls)))
    )


def recover_in_tags(context: CallContext, read_calls: ReadCalls) -> Reader[bool]:
    """Tries each kind of recovery where a header should follow one of the format's own openers."""
    if context.turn.in_other_format:
        return False
    if (
        (yield from _recover_own_format(context, closes_group=False))
        or (yield from _read_other_format(context, read_calls))
        or (yield from _read_if_complete(context, partial(_read_other_format_in_own_tag, read_calls)))
    ):
        return True
    if context.after_last_call > context.opening or context.scan.position == context.opening:
        return False
    context.scan.rewind(context.opening)  # The other format may have the same wrapper as the model's own format.
    return (yield from _read_other_format(context, read_calls))


def name_after_marker(context: CallContext) -> Reader[str | None]:
    """Tells a call that broke before its arguments from prose that only mentions a marker.

    Returns the offered tool that the broken call names, an empty string if it is a call that names no such tool, or
    None if the text is prose.
    """
    scan, compiled = context.scan, context.compiled
    with scan.attempt(at=context.emitter.call.start if compiled.format.section else context.after_last_call):
        ahead = yield from scan.peek(_TEXT_AHEAD)
    text, ran_out = ahead[0] if ahead else "", scan.ran_out
    if compiled.empty_wrapper.match(text):  # The wrapper is empty, so any name belongs to a later call.
        return None
    for word in _WORD_OR_PAUSE.finditer(text):
        names = (name for name in context.turn.tools if text.startswith(name, word.start()))
        name = max(names, key=len, default="")
        if name and not _MORE_WORDS.match(text, word.start() + len(name)):
            return name
        # The name may come after the arguments.
        if word[0] in ("arguments", "parameters") and context.begins_line:
            return ""
        if word[0] not in compiled.header_words and not word[0].isdigit():
            return "" if context.begins_line and ran_out and word.end() == len(text) and "{" in text else None
    return "" if context.begins_line and ran_out else None


def _read_irregular_header(context: CallContext, form: CallForm, *, garbled: bool = False) -> Reader[Header | None]:
    """Reads the header's own tokens in any order, and one offered name, up to the body. Any other word fails.

    Some tag must mark the text as a call. In a section, which may hold noise, that tag must be the header's first. A
    `garbled` header needs no such tag, and one word before its name may be misspelt.
    """
    scan, name = context.scan, None
    marked = garbled or (not context.bare and not form.first_token)
    name_may_follow, may_misspell = form.call.named, garbled
    for count in range(_MAX_HEADER_TOKENS):
        token = yield from scan.peek(form.header_token)
        if (count or garbled) and marked and (name or not form.call.named):
            body = yield from peek_body(context, form, name)
            # The same marker may both close a call and stand in its header, as a code fence does.
            if body and not (token and token[0].startswith(body[0]) and body.lastgroup != "argument"):
                return Header(form, name, body, regular=False)
        if name_may_follow and (found := (yield from _read_name(context, form))):
            if name not in (None, found):
                return None
            name, name_may_follow = found, False
        elif token:
            scan.take(token)
            if token["token"][0] in "<[":
                name_may_follow = form.call.named
            marked |= token["token"] == form.first_token if form.first_token else token["token"][0] in "<["
        elif may_misspell and not name and (yield from _accept_misspelt_word(context, form)):
            may_misspell = False
        else:
            break
    return None


def _accept_misspelt_word(context: CallContext, form: CallForm) -> Reader[bool]:
    hit = yield from context.scan.accept(_WORD)
    return bool(hit and any(_one_edit_apart(hit["word"], word) for word in form.header_words))


def _one_edit_apart(a: str, b: str) -> bool:
    """Whether one character was changed, added or lost, or two were swapped."""
    if abs(len(a) - len(b)) > 1:
        return False
    at = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[at:], b[at:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]


def _read_name(context: CallContext, form: CallForm) -> Reader[str | None]:
    """Reads the longest offered name that comes next.

    The name must end with its word, unless it runs into a key that lost its opener.
    """
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(_NAME)
    word = hit["word"] if hit else ""
    for end in range(len(word), 0, -1):
        if hit and (name := context.offered(word[:end])):
            scan.rewind(start + len(hit[1]) + end)
            if not word[end : end + 1].replace("_", "a").isalnum():
                return name
            if (
                form.ends_in_name
                and (body := (yield from peek_body(context, form, name)))
                and body.lastgroup == "damaged_argument"
            ):
                return name
            scan.rewind(start)
    return None


def _read_if_complete(context: CallContext, read: Callable[[CallContext], Reader[None]]) -> Reader[bool]:
    """Runs `read` without emitting events. If that gives complete calls of offered tools, runs it again for real."""
    scan, lookahead = context.scan, context.lookahead()
    if not scan.may_reread:
        return False
    with scan.attempt() as attempt:
        try:
            yield from read(lookahead)
        except Malformed:
            return False
        length = scan.position - attempt.start
    if not _are_complete_calls(lookahead):
        return False
    scan.reread -= length  # Only a failed attempt can repeat without progress, so only those count against the budget.
    yield from read(context)
    context.after_last_call = scan.position
    return True


def _are_complete_calls(lookahead: CallContext) -> bool:
    events = lookahead.emitter.events
    offered = all(event.name in lookahead.turn.tools for event in events if isinstance(event, CallStart))
    repairs = {event.kind for event in events if isinstance(event, Repair)}
    return lookahead.emitter.complete_calls > 0 and offered and repairs.isdisjoint(_SIGNS_OF_INCOMPLETE_CALLS)


def _recover_own_format(context: CallContext, *, closes_group: bool) -> Reader[bool]:
    """Recovers calls in the model's own format that have a renamed section, or a garbled or missing opener."""
    if context.compiled.format.channels:  # The closers end the turn and are often withheld, so they prove nothing.
        return False
    if context.compiled.format.group and (yield from _read_if_complete(context, _read_renamed_group)):
        return True
    found = yield from _read_if_complete(context, _read_garbled_call)
    if found and closes_group:
        yield from context.close_group()
    return found


def _read_renamed_group(context: CallContext) -> Reader[None]:
    """Reads calls in a section or wrapper of any name."""
    scan, compiled = context.scan, context.compiled
    if not (yield from scan.accept(compiled.any_group_open)):
        raise Malformed
    while (yield from scan.peek(compiled.call_header)):
        context.begin_header()
        start = scan.position
        header = yield from read_header(context, compiled.call_open)
        if not is_well_formed(context, header):
            header = (yield from repair_header(context, start)) or header
        if not header:
            raise Malformed
        yield from read_call(context, header)
    if not (yield from scan.accept(compiled.any_group_close)):
        raise Malformed
    context.emitter.repair("sibling_section")


def _read_garbled_call(context: CallContext) -> Reader[None]:
    if not (header := (yield from _read_garbled_header(context))):
        raise Malformed
    context.emitter.repair("garbled_opener")
    start = context.scan.position
    yield from read_call(context, header)
    # A code fence may close a call, but it is too common to prove that the text was a call.
    if context.scan.text_since(start).endswith("`"):
        raise Malformed


def _read_garbled_header(context: CallContext) -> Reader[Header | None]:
    """Reads a header whose opener is missing or misspelt. Only the call's closer can prove that it was a header."""
    scan, start, valid_opener = context.scan, context.scan.position, context.compiled.any_opener
    for form in (form for form in context.compiled.forms.values() if form.expects_closer and not form.call.bare):
        scan.rewind(start)
        skipped = not (yield from scan.peek(valid_opener)) and (yield from scan.accept(form.garbled_tag))
        # The skipped tag is ordinary text before a well-formed call.
        if skipped and (yield from scan.peek(valid_opener)):
            continue
        if header := (yield from _read_irregular_header(context, form, garbled=True)):
            return header
    return None


def _read_other_format(context: CallContext, read_calls: ReadCalls) -> Reader[bool]:
    """Reads calls with the first other built-in format that finds complete calls here."""
    opener = yield from context.scan.peek(_builtin_formats().opener)
    for format in _builtin_formats().beginning_with(opener) if opener else ():
        differs = format.call != context.compiled.format.call or format.group != context.compiled.format.group
        if differs and (yield from _read_if_complete(context, partial(_read_as, format, read_calls))):
            return True
    return False


def _read_as(format: Format, read_calls: ReadCalls, context: CallContext) -> Reader[None]:
    context.emitter.repair("foreign_call")
    turn = replace(context.turn, compiled=compile_format(format, calls=True), in_other_format=True)
    if not (yield from read_calls(turn, CallLead.BARE_OPENER)):
        raise Malformed


def _read_other_format_in_own_tag(read_calls: ReadCalls, context: CallContext) -> Reader[None]:
    """Reads another format's calls inside the call tags of the model's own format."""
    scan, compiled = context.scan, context.compiled
    if not (yield from scan.accept(compiled.call_tag)):
        raise Malformed
    while (yield from _read_other_format(context, read_calls)):
        pass
    closed = (yield from scan.accept(compiled.call_close)) or not compiled.format.call[0].close
    if not (closed or (yield from scan.peek(AT_END))):
        raise Malformed


def _read_other_format_in_any_tag(read_calls: ReadCalls, context: CallContext) -> Reader[None]:
    """Reads another format's calls between any opening tag and any closing tag."""
    if not (yield from context.scan.accept(_TAG)):
        raise Malformed
    while (yield from _read_other_format(context, read_calls)):
        pass
    if not (yield from context.scan.accept(_CLOSING_TAG)):
        raise Malformed


class _BuiltinFormats:
    """The built-in formats, looked up by the tag that their calls begin with. A model may write in any of them."""

    def __init__(self) -> None:
        # Where two formats read the same text differently, the format that was checked against real output wins.
        formats = sorted(Catalogue().tool_formats, key=lambda format: _EVIDENCE.index(format.checked))
        self._formats = [(format, call_tags(format)) for format in formats]
        self._tags = {f"tag{index}": tag for index, tag in enumerate(builtin_call_tags())}
        self.opener = Next(**{kind: [with_any_bars(tag)] for kind, tag in self._tags.items()})

    def beginning_with(self, opener: Hit) -> list[Format]:
        tag = self._tags[str(opener.lastgroup)]
        return [format for format, tags in self._formats if tag.startswith(tags)]


_builtin_formats = cache(_BuiltinFormats)
