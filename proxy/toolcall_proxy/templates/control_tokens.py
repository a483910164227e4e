"""The guard escapes control tokens in users' text, so that the model reads them as text.

A word joiner (U+2060) goes after the token's first character. That needs no tokenizer, and so suits every backend. The
parser takes it out of the output again. A spelling that already holds joiners gets one more, so it too comes back as
typed.

A template may also make a token of a user's text, by adding brackets or removing something. So whatever could be part
of a token is marked before rendering. In the finished prompt, each token that holds a mark is escaped, and the marks
are removed.

The tags round a tool result, such as <tool_response>, are escaped only inside results, since system prompts explain
them. So results have a guard of their own, with more tokens and another mark.
"""

import re
from collections import Counter

from toolcall_proxy.formats.definition import HOLE, Format
from toolcall_proxy.templates.probes import ANSWER, CALL, QUESTION, RESULT, SYSTEM, Prober, calling, say, tool
from toolcall_proxy.templates.sources import TemplateSource

# What the proxy itself puts round a tool result that the template cannot write as one.
RESULT_OPENER, RESULT_CLOSER = "<tool_response>", "</tool_response>"

_TAG = re.compile(r"<[^<>\s]{1,48}>|\[/?[A-Z_]{3,32}\]|\[\|\w{1,32}\|\]")
_TAG_OR_OPENER = re.compile(rf"{_TAG.pattern}|<[\w:-]{{1,48}} (?=\w+=)")  # An opener with attributes ends at its name.
# Tags that no one would take for markup. Prompts explain <tool_response> and its like, so see `result_tags` for those.
CONTROL_TAG = re.compile(r"<[|｜][^<>\s]{1,48}>|<[^<>\s]{1,48}[|｜]>|\[/?[A-Z_]{3,32}\]|\[\|\w{1,32}\|\]")
_ROUND_SYSTEM = re.compile(rf"({_TAG.pattern})\W*?{SYSTEM}\W*?({_TAG.pattern})")
# A delimiter that is no tag, such as ]~b]
_SYMBOLS = re.compile(r"(?<!\S)[^\w\s]{2,4}[a-z]{1,3}[^\w\s]{1,3}")
_WORDED = re.compile(r"<\|\w+\|>[a-z]+<\|\w+\|>")  # one marker of three tokens, as in <|close|>message<|sep|>
_SIGNS = re.compile(r"[^\w\s][a-z]{1,3}[^\w\s]{2,3}(?!\S)")  # an end token that is no tag, such as [e~[
# What a tokenizer may hold as one token within a marker: a tag, a word between bars, a prefix before a tag.
_WITHIN_MARKER = [re.compile(pattern) for pattern in (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜]+｜", r"^.+(?=<)")]


def marker_tokens(format: Format) -> frozenset[str]:
    """The parts of the format's markers that may be special tokens, which a backend must not drop."""
    markers = (marker for marker in format.markers() if marker not in format.end)
    pieces = {piece.strip() for marker in markers for piece in HOLE.split(marker)[::2]}
    within = {token for piece in pieces for pattern in _WITHIN_MARKER for token in pattern.findall(piece)}
    return frozenset(token for token in pieces | within if len(token) > 2 and not re.search(r"\s", token))


def written_marker_tokens(prober: Prober, format: Format) -> frozenset[str]:
    """The tags that a format knows only in part, as in <tool_call:{any}>, in this template's own spelling."""
    partial = {tag for marker in format.markers() for tag in _TAG.findall(marker) if "{any}" in tag}
    patterns = (re.escape(tag).replace(re.escape("{any}"), r"[^<>\s]*") for tag in partial)
    turn = prober.tool_turn(prober.thought, **prober.thinking)
    return frozenset(tag for pattern in patterns for tag in re.findall(pattern, turn))


def answer_end_tokens(prober: Prober, format: Format) -> tuple[str, ...]:
    """The tokens that follow an answer."""
    after = prober.chat().partition(ANSWER)[2].lstrip()
    for closer in format.content.close if format.content else ():
        after = after.removeprefix(closer.strip()).lstrip()
    # In a channel format a message's closer need not end the turn, and the token after it begins the next message.
    token = None if format.channels else _WORDED.match(after) or _TAG.match(after) or _SIGNS.match(after)
    return tuple(dict.fromkeys(filter(None, (token and token[0], prober.source.tokens.get("eos_token")))))


def turn_end_tokens(prober: Prober, format: Format) -> tuple[str, ...]:
    """The tokens with which the model ends a turn of any kind."""
    turn, closers = prober.tool_turn().rpartition(QUESTION)[2], (format.group or format.call[0]).close
    _, closer, after = turn.partition(RESULT)[0].rpartition(closers[0].strip()) if closers else ("", "", "")
    token = CONTROL_TAG.match(after.lstrip()) if closer else None
    written = [*answer_end_tokens(prober, format), *([token[0]] if token else [])]
    ours = marker_tokens(format) - {*format.end, prober.source.tokens.get("eos_token")}
    # What follows an answer may also begin a call, where that is a message of its own.
    openers = [marker.strip() for pair in (format.group, *format.call) if pair for marker in pair.open]
    ends = (end for end in (*written, *format.end) if end not in ours)
    return tuple(dict.fromkeys(end for end in ends if not any(opener.startswith(end) for opener in openers)))


def forgeable(prober: Prober, source: TemplateSource, format: Format) -> frozenset[str]:
    """The tokens with which a message could forge a turn. Call and think markers are not among them."""
    skeleton = prober.chat()
    named = [source.tokens.get(name, "") for name in ("bos_token", "eos_token")]
    pairs = [] if format.channels else [*format.reasoning, *filter(None, [format.content])]
    for text in filter(None, (*named, *(marker.strip() for pair in pairs for marker in pair.open + pair.close))):
        skeleton = skeleton.replace(text, " ")
    turns = skeleton[max(0, skeleton.find(QUESTION) - 60) :]  # before that, a default system text may hold markup
    delimiters = {*_TAG.findall(turns), *_SYMBOLS.findall(_TAG.sub(" ", turns))}
    # Some templates write the system role's delimiters only if there is a system message.
    with_system = prober.render(say("system", SYSTEM), say("user", QUESTION))
    others = {*source.special, *CONTROL_TAG.findall(skeleton + prober.tool_turn() + with_system)}
    if enclosed := _ROUND_SYSTEM.search(with_system):
        others.update(enclosed.groups())
    if not format.channels:
        others -= marker_tokens(format)
    return frozenset(token for token in (*named, *format.end, *delimiters, *others) if len(token) > 2)


def result_tags(prober: Prober, format: Format) -> frozenset[str]:
    """The tags that stand round a tool result, which are those that one more result adds to a prompt."""
    call, result = calling([CALL])
    prompts = (prober.render(say("user", QUESTION), call, *[result] * count, tools=[tool()]) for count in range(3))
    none, one, two = (Counter(_TAG_OR_OPENER.findall(prompt.rpartition(QUESTION)[2])) for prompt in prompts)
    # A second result adds the tags round each result. The first also adds those round all results, but it may change
    # how the template writes the call or begins the answer, so the model's own markers do not count there.
    added = {*(two - one)} | ({*(one - none)} - marker_tokens(format))
    openers = {f"<{tag[2:]}" for tag in added if tag.startswith("</")}  # also without the template's attributes
    return frozenset({RESULT_OPENER, RESULT_CLOSER, *added, *openers})
