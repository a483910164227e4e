"""A call's header: its opener as the format spells it, or else the same pieces with some missing or repeated."""

from typing import NamedTuple

from proxy.parsing.forms import CallForm
from proxy.parsing.literals import Malformed
from proxy.parsing.markers import Hit, Markers
from proxy.parsing.scanner import Reader
from proxy.parsing.state import CallContext

_MAX_PIECES = 48


class Header(NamedTuple):
    form: CallForm
    name: str | None  # None where the body holds it
    body: Hit | None  # the unread marker that begins the body, if there is one
    regular: bool = True


def read_header(context: CallContext, openers: Markers) -> Reader[Header]:
    scan, start = context.scan, context.scan.position
    header = None
    if opener := (yield from scan.accept(openers)):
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
    if not header:
        raise Malformed
    return header


def _body(context: CallContext, form: CallForm, name: str | None) -> Reader[Hit | None]:
    if hit := (yield from context.scan.peek(form.body)):
        header = form.call.body == "elements" and (yield from context.scan.peek(context.syntax.call_header))
        return None if header else hit  # a header looks like one more element
    hit = (yield from context.scan.peek(form.keyless)) if name else None
    return hit if hit and name and context.turn.shapes[context.offered(name) or ""].declares(hit["key"]) else None


def _read_irregular(context: CallContext, form: CallForm) -> Reader[Header | None]:
    """Pieces of the header in any order, and one offered name, up to the body. Any other word ends the attempt.

    Some tag must mark the text as a call. In a section, which may hold noise, that is the header's first.
    """
    scan, name = context.scan, None
    marked, name_may_follow = not context.bare and not form.first_token, form.call.named
    for count in range(_MAX_PIECES):
        token = yield from scan.peek(form.header_token)
        if count and marked and (name or not form.call.named):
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
        else:
            break
    return None


def _read_name(context: CallContext, form: CallForm) -> Reader[str | None]:
    """The longest offered name that stands next: a whole word, or one that ran into a key that lost its opener."""
    scan, start = context.scan, context.scan.position
    hit = yield from scan.peek(form.header_word)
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
