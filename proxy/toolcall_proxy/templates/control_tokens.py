"""Finds a model's control tokens from its chat template and its tool call format, without running a tokenizer."""

import re
from collections import Counter

from toolcall_proxy.formats.definition import HOLE, Format
from toolcall_proxy.templates.probes import (
    ANSWER,
    CALL,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    SYSTEM,
    Prober,
    calling,
    say,
    tool,
)
from toolcall_proxy.templates.sources import TemplateSource

# The proxy wraps a tool result in these tags when it has to render the result as a user message.
RESULT_OPENER, RESULT_CLOSER = "<tool_response>", "</tool_response>"
# The proxy wraps a system message in these tags when it has to add the message to a tool result.
NOTE_OPENER, NOTE_CLOSER = "<system_message>", "</system_message>"

_TAG = re.compile(r"<[^<>\s]{1,48}>|\[/?[A-Z_]{3,32}\]|\[\|\w{1,32}\|\]")
# This also matches an opening tag with attributes, up to the end of its name.
_TAG_OR_OPENER = re.compile(rf"{_TAG.pattern}|<[\w:-]{{1,48}} (?=\w+=)")
# These tags cannot be mistaken for ordinary markup. Tags such as <tool_response> are not matched, because system
# prompts explain them; `result_tags` finds those.
_CONTROL_TAG = re.compile(r"<[|｜][^<>\s]{1,48}>|<[^<>\s]{1,48}[|｜]>|\[/?[A-Z_]{3,32}\]|\[\|\w{1,32}\|\]")
_AROUND_SYSTEM = re.compile(rf"({_TAG.pattern})\W*?{SYSTEM}\W*?({_TAG.pattern})")
# This matches a delimiter such as ]~b], which is not a tag.
_SYMBOL_DELIMITER = re.compile(r"(?<!\S)[^\w\s]{2,4}[a-z]{1,3}[^\w\s]{1,3}")
# This matches a marker of three tokens, such as <|close|>message<|sep|>.
_THREE_TOKEN_MARKER = re.compile(r"<\|\w+\|>[a-z]+<\|\w+\|>")
# This matches an end token such as [e~[, which is not a tag.
_SYMBOL_END_TOKEN = re.compile(r"[^\w\s][a-z]{1,3}[^\w\s]{2,3}(?!\S)")
# These parts of a marker may each be a single token: a tag, a word between bars, or a prefix before a tag.
_WITHIN_MARKER = [re.compile(pattern) for pattern in (r"<[^<>]+>", r"\[[^\[\]]+\]", r"｜[^｜]+｜", r"^.+(?=<)")]


def marker_tokens(format: Format) -> frozenset[str]:
    """Return the parts of the format's markers that may be special tokens, which a backend must not drop."""
    markers = (marker for marker in format.markers() if marker not in format.end)
    pieces = {piece.strip() for marker in markers for piece in HOLE.split(marker)[::2]}
    within = {token for piece in pieces for pattern in _WITHIN_MARKER for token in pattern.findall(piece)}
    return frozenset(token for token in pieces | within if len(token) > 2 and not re.search(r"\s", token))


def written_marker_tokens(prober: Prober, format: Format) -> frozenset[str]:
    """Return this template's spelling of the tags that the format gives with a wildcard, as in <tool_call:{any}>."""
    partial = {tag for marker in format.markers() for tag in _TAG.findall(marker) if "{any}" in tag}
    patterns = (re.escape(tag).replace(re.escape("{any}"), r"[^<>\s]*") for tag in partial)
    turn = prober.tool_turn(prober.thought, **prober.thinking)
    return frozenset(tag for pattern in patterns for tag in re.findall(pattern, turn))


def answer_end_tokens(prober: Prober, format: Format) -> tuple[str, ...]:
    """Return the tokens that end a plain answer: the one that the template writes after it, and EOS."""
    after = prober.chat().partition(ANSWER)[2].lstrip()
    for closer in format.content.close if format.content else ():
        after = after.removeprefix(closer.strip()).lstrip()
    # In a channel format a message's closer need not end the turn, and the token after it begins the next message.
    token = (
        None
        if format.channels
        else _THREE_TOKEN_MARKER.match(after) or _TAG.match(after) or _SYMBOL_END_TOKEN.match(after)
    )
    return tuple(dict.fromkeys(filter(None, (token and token[0], prober.source.tokens.get("eos_token")))))


def turn_end_tokens(prober: Prober, format: Format) -> tuple[str, ...]:
    """Return the tokens with which the model ends a turn, whether that is an answer or tool calls."""
    turn, closers = prober.tool_turn().rpartition(QUESTION)[2], (format.group or format.call[0]).close
    _, closer, after = turn.partition(RESULT)[0].rpartition(closers[0].strip()) if closers else ("", "", "")
    token = _CONTROL_TAG.match(after.lstrip()) if closer else None
    written = [*answer_end_tokens(prober, format), *([token[0]] if token else [])]
    call_markers = marker_tokens(format) - {*format.end, prober.source.tokens.get("eos_token")}
    # If a call is a message of its own, the token after an answer may also begin a call. Such a token does not end the
    # turn.
    openers = [marker.strip() for pair in (format.group, *format.call) if pair for marker in pair.open]
    ends = (end for end in (*written, *format.end) if end not in call_markers)
    return tuple(dict.fromkeys(end for end in ends if not any(opener.startswith(end) for opener in openers)))


def message_delimiters(prober: Prober, format: Format) -> tuple[tuple[str, str], ...]:
    """Return the text that begins a user message, as a role and a delimiter, for llama.cpp's context checkpoints.

    Many templates begin a tool result in the same way. Its longer delimiter then comes first, since the first match
    counts. No delimiter ends in whitespace, which a tokenizer might merge with the message's own text.
    """
    between, found, _ = prober.chat().partition(ANSWER)[2].partition(FOLLOW_UP)
    user = between.strip()
    for closer in (*(format.content.close if format.content else ()), *answer_end_tokens(prober, format), *format.end):
        # The token that ends the answer may itself be the start of the user's message.
        user = user.removeprefix(closer.strip()).strip() or user
    if not found or not user:
        return ()
    before_result, found, _ = prober.tool_turn().partition(QUESTION)[2].partition(RESULT)
    _, shared, rest = before_result.rpartition(user)
    tool = (("tool", user + rest.rstrip()),) if found and shared and rest.strip() else ()
    return *tool, ("user", user)


def forgeable_tokens(prober: Prober, source: TemplateSource, format: Format) -> frozenset[str]:
    """Return the tokens with which a client's text could forge a turn. Tool call and reasoning markers are excluded."""
    skeleton = prober.chat()
    named = [source.tokens.get(name, "") for name in ("bos_token", "eos_token")]
    pairs = [] if format.channels else [*format.reasoning, *filter(None, [format.content])]
    for text in filter(None, (*named, *(marker.strip() for pair in pairs for marker in pair.open + pair.close))):
        skeleton = skeleton.replace(text, " ")
    # Earlier text is skipped, because a default system prompt may contain ordinary markup.
    turns = skeleton[max(0, skeleton.find(QUESTION) - 60) :]
    delimiters = {*_TAG.findall(turns), *_SYMBOL_DELIMITER.findall(_TAG.sub(" ", turns))}
    # Some templates write the system role's delimiters only if there is a system message.
    with_system = prober.render(say("system", SYSTEM), say("user", QUESTION))
    others = {*source.special, *_CONTROL_TAG.findall(skeleton + prober.tool_turn() + with_system)}
    if enclosed := _AROUND_SYSTEM.search(with_system):
        others.update(enclosed.groups())
    if not format.channels:
        others -= marker_tokens(format)
    return frozenset(token for token in (*named, *format.end, *delimiters, *others) if len(token) > 2)


def result_tags(prober: Prober, format: Format) -> frozenset[str]:
    """Return the tags that a tool result must not contain: the proxy's own, and those that the template puts around it.

    The template's tags are found by comparing prompts with zero, one and two results.
    """
    call, result = calling([CALL])
    prompts = (prober.render(say("user", QUESTION), call, *[result] * count, tools=[tool()]) for count in range(3))
    without_result, with_one, with_two = (
        Counter(_TAG_OR_OPENER.findall(prompt.rpartition(QUESTION)[2])) for prompt in prompts
    )
    # A second result adds the tags around each result. The first also adds the tags around all results, but it may
    # change how the template writes the call or begins the answer, so the format's own markers are ignored there.
    added = {*(with_two - with_one)} | ({*(with_one - without_result)} - marker_tokens(format))
    # Include the plain opening tag, without the template's attributes.
    openers = {f"<{tag[2:]}" for tag in added if tag.startswith("</")}
    return frozenset({RESULT_OPENER, RESULT_CLOSER, NOTE_OPENER, NOTE_CLOSER, *added, *openers})
