"""Reads a call's header: the opener as the format spells it, or its pieces with some missing, repeated or garbled."""

import re
from typing import NamedTuple

from toolcall_proxy.parsing.arguments.keys import one_edit_apart
from toolcall_proxy.parsing.context import CallContext
from toolcall_proxy.parsing.lexer.call_forms import CallForm
from toolcall_proxy.parsing.lexer.patterns import NAME, Hit, Markers, Next, Pattern
from toolcall_proxy.parsing.lexer.scanner import Reader

_MAX_PIECES = 48
_WORD = Next(word=[Pattern(r"\w{3,64}+")])
_NAME = Next(word=[Pattern(NAME + "+")])


class Header(NamedTuple):
    form: CallForm
    name: str | None  # None if the body holds the name.
    body: Hit | None  # The marker that begins the body, still unread.
    regular: bool = True


def read_header(context: CallContext, openers: Markers) -> Reader[Header | None]:
    scan, start = context.scan, context.scan.position
    header = None
    if opener := (yield from scan.accept(openers)):
        context.damaged_bars = context.damaged_bars or opener["damaged"]
        form = context.syntax.forms[str(opener.lastgroup)]
        name = context.name_in(opener, "name").rstrip() if form.call.named else None
        header = Header(form, name, (yield from _body(context, form, name)))
        if header.body and (name is None or context.offered(name)):
            return header
    end = scan.position
    for form in context.syntax.forms.values():
        scan.rewind(start)
        if irregular := (yield from _read_irregular(context, form)):
            return irregular
    scan.rewind(end)
    return header


def read_garbled_header(context: CallContext) -> Reader[Header | None]:
    """A header whose opener is missing or misspelt. Only the call's closer can prove that it was one."""
    scan, start, sound = context.scan, context.scan.position, context.syntax.any_opener
    for form in (form for form in context.syntax.forms.values() if form.expects_closer and not form.call.bare):
        scan.rewind(start)
        skipped = not (yield from scan.peek(sound)) and (yield from scan.accept(form.garbled_tag))
        if skipped and (yield from scan.peek(sound)):  # That tag only stands before a call.
            continue
        if header := (yield from _read_irregular(context, form, garbled=True)):
            return header
    return None


def _body(context: CallContext, form: CallForm, name: str | None) -> Reader[Hit | None]:
    if hit := (yield from context.scan.peek(form.body)):
        header = form.call.body == "elements" and (yield from context.scan.peek(context.syntax.call_header))
        return None if header else hit  # The next call's header looks like one more element.
    hit = (yield from context.scan.peek(form.keyless)) if name else None
    return hit if hit and name and context.shape_of(name).declares(hit["key"]) else None


def _read_irregular(context: CallContext, form: CallForm, *, garbled: bool = False) -> Reader[Header | None]:
    """Reads pieces of the header in any order, and one offered name, up to the body. Any other word fails.

    Some tag must mark the text as a call. In a section, which may hold noise, that must be the header's first tag.
    A `garbled` header needs no such tag, and one word before its name may be misspelt.
    """
    scan, name = context.scan, None
    marked = garbled or (not context.bare and not form.first_token)
    name_may_follow, may_misspell = form.call.named, garbled
    for count in range(_MAX_PIECES):
        token = yield from scan.peek(form.header_token)
        if (count or garbled) and marked and (name or not form.call.named):
            body = yield from _body(context, form, name)
            # One marker may both close a call and stand in its header, as a fence does.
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
    return bool(hit and any(one_edit_apart(hit["word"], word) for word in form.header_words))


def _read_name(context: CallContext, form: CallForm) -> Reader[str | None]:
    """The longest offered name that comes next. It is a whole word, unless it runs into a key that lost its opener."""
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(_NAME)
    word = hit["word"] if hit else ""
    for end in range(len(word), 0, -1):
        if hit and (name := context.offered(word[:end])):
            scan.rewind(start + len(hit[1]) + end)
            if not word[end : end + 1].replace("_", "a").isalnum():
                return name
            if form.ends_in_name and (body := (yield from _body(context, form, name))) and body.lastgroup == "keyless":
                return name
            scan.rewind(start)
    return None


# MERGED parsing.mentions: Tells a call that broke before its arguments from prose that only mentions a marker.


_AHEAD = Markers(text=[Pattern(r"[\s\S]{0,300}+")])
_WORD_OR_PAUSE = re.compile(r"""\w+|(?<!["'\d])[,.;!?]\s""")
_GOES_ON = re.compile(r"\w| +\w")


def name_after_marker(context: CallContext) -> Reader[str | None]:
    """The offered tool that the broken call names, "" if it is a call that names none, or None if it is prose."""
    scan, syntax = context.scan, context.syntax
    position, ran_out = scan.position, scan.ran_out
    scan.rewind(context.out.call.start if syntax.format.section else context.after_last_call)
    ahead = yield from scan.peek(_AHEAD)
    scan.rewind(position)
    scan.ran_out, text = ran_out, ahead[0] if ahead else ""
    if syntax.empty_wrapper.match(text):  # The wrapper is empty, so any name belongs to a later call.
        return None
    for word in _WORD_OR_PAUSE.finditer(text):
        names = (name for name in context.turn.tools if text.startswith(name, word.start()))
        name = max(names, key=len, default="")
        if name and not _GOES_ON.match(text, word.start() + len(name)):
            return name
        if word[0] in ("arguments", "parameters") and context.begins_line:  # The name may come after them.
            return ""
        if word[0] not in syntax.words and not word[0].isdigit():
            return "" if context.begins_line and ran_out and word.end() == len(text) and "{" in text else None
    return "" if context.begins_line and ran_out else None
