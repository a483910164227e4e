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

import bisect
import itertools
import json
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import regex

from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.core.errors import OVERFLOW, RequestError
from toolcall_proxy.parsing.lexer.patterns import Markers, Pattern
from toolcall_proxy.schema.alternatives import TYPES
from toolcall_proxy.templates.template import MAX_CHARACTERS

JOINER = "\u2060"

# Templates compare these in a schema, so they must stay as they are.
_KEYWORDS = frozenset({"type", "name", "description", "properties", "required", "items", "enum", "default", *TYPES})
# A template may look for a whole tag, such as </think>, and one that is whole begins no other token.
_REST_OF_TAG = r"(?:/?[\w:|｜▁-]{1,64}[>\]])"


class TokenEscaper:
    """Escapes `tokens`, and finds the escaped spellings of those and of `also_restored` in the model's output.

    `also_restored` are the tokens that another guard escapes in other parts of the same prompt.
    """

    def __init__(self, tokens: Iterable[str], also_restored: Iterable[str] = ()) -> None:
        tokens = sorted(tokens)
        restored = sorted({*tokens, *also_restored})
        groups = _by_first(sorted({spelling for token in restored for spelling in _json_spellings(token)}))
        self._mark = new_mark()
        self._token = re.compile(_starts(tokens, joiners=""))
        self._firsts = [first for first, _ in groups]
        # Whatever loses a joiner in the output must gain one here, if it was typed with any.
        spelled = f"{_starts(tokens, joiners='')}|{_starts(restored, joiners=f'{JOINER}{{1,64}}')}"
        self._beginning = re.compile(f"({spelled})|[{re.escape(''.join(self._firsts)) or chr(0)}](?!{_REST_OF_TAG})")
        self.tokens = frozenset(tokens)
        self._longest = max(map(len, tokens), default=0)
        self._endings = "".join(f"{token[1:]}\0" for token in tokens)
        self._last_character = re.compile(f"[{re.escape(''.join({token[-1] for token in tokens})) or chr(0)}]")
        self._bare_words = frozenset(re.sub(r"^\W+|\W+$", "", token) for token in tokens) - _KEYWORDS
        # Inside a call's arguments the model may write the joiner as a JSON escape. The rest of the token is only
        # looked at, since its last character may begin another.
        self.escaped = Markers(
            token=[
                Pattern(rf"{regex.escape(first)}(?:{JOINER}|\\u2060){JOINER}{{0,64}}+(?={_any_of(rests)})", first)
                for first, rests in groups
            ]
        )

    def marked(self, text: str, room: int) -> str:
        """The text with its tokens escaped and its possible parts of tokens marked. It may take `room` characters."""
        beginnings = sum(map(text.count, self._firsts))
        if len(text) + beginnings * len(self._mark) > room:
            message = f"The request holds more than {MAX_CHARACTERS:,} characters of text, which exceeds the context"
            raise RequestError(message, code=OVERFLOW, param="messages")
        if beginnings:
            text = self._beginning.sub(self._escaped_or_marked, text)
        elif text.isalnum() and text not in self._bare_words and not self._last_character.search(text):
            return text  # most keys and many values are plain words
        # A template's brackets can complete a text that begins with a token's ending, or that is a token's middle.
        start = len(text) - len(text.lstrip()) if text[:1].isspace() else 0
        head = text[start : start + self._longest]
        if any(f"{head[: last.end()]}\0" in self._endings for last in self._last_character.finditer(head)):
            return text[:start] + self._mark + text[start:]
        if len(head) < self._longest or text[start + self._longest :].isspace():
            whole = head.rstrip()
            if whole and (
                whole in self._bare_words or (not whole.replace("_", "").isalnum() and whole in self._endings)
            ):
                return text[: start + len(whole)] + self._mark + text[start + len(whole) :]
        return text

    def sealed(self, prompt: str) -> str:
        """The finished prompt: each token that holds a mark is escaped, and the marks are removed."""
        if self._mark not in prompt:
            return prompt
        pieces = prompt.split(self._mark)
        text, marks = "".join(pieces), [*itertools.accumulate(map(len, pieces[:-1]))]
        forged = []
        for hit in self._token.finditer(text):
            at, following = hit.start(), bisect.bisect_right(marks, hit.start())
            ends = range(marks[following] + 1, at + self._longest + 1) if following < len(marks) else ()
            if any(text[at:end] in self.tokens for end in ends if end <= len(text)):
                forged.append(at)
        return _escaped_at(text, forged)

    def quote(self, text: str, markers: Collection[str]) -> str:
        """Escapes every control token but the format's own `markers`, so that a model's output can be sent back."""
        own = tuple(markers)
        return _escaped_at(
            text, [hit.start() for hit in self._token.finditer(text) if not text.startswith(own, hit.start())]
        )

    def _escaped_or_marked(self, beginning: re.Match[str]) -> str:
        checkpoint()
        return beginning[0] + (JOINER if beginning[1] else self._mark)


class RequestGuard:
    """Marks one request's values before they enter the template, and limits their total size."""

    def __init__(self, escaper: TokenEscaper) -> None:
        self._escaper, self._room = escaper, MAX_CHARACTERS

    def __call__(self, value: Any) -> Any:
        """A copy of a JSON value, with its strings and keys marked."""
        self._room -= 1
        checkpoint()
        if isinstance(value, str):
            return self.marked_by(self._escaper, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [*map(self, value)] if isinstance(value, list) else value

    def marked_by(self, escaper: TokenEscaper, text: str) -> str:
        """The text as that guard marks it. It counts towards this request's size."""
        text = escaper.marked(text, self._room) if text else text
        self._room -= len(text)
        return text


def new_mark() -> str:
    """Text that no client can guess. Digits pass unchanged through every filter, escape and tokenizer."""
    return str(secrets.randbelow(9 * 10**15) + 10**15)


def restore(escaped: str) -> str:
    """The beginning of an escaped token, as `Guard.guarded` matches it, without the joiner that was added."""
    return escaped[0] + (escaped[2:] if escaped[1] == JOINER else escaped[1:].removeprefix("\\u2060"))


def _json_spellings(token: str) -> set[str]:
    """The token, and the ways in which all but its first character may stand in the JSON of a call's arguments."""
    rests = {token[1:], *(json.dumps(token[1:], ensure_ascii=ascii)[1:-1] for ascii in (False, True))}
    return {token[0] + spelling for rest in rests for spelling in (rest, rest.replace("/", "\\/"))}


def _starts(tokens: list[str], *, joiners: str) -> str:
    """A pattern that matches only a token's first character, so that tokens which overlap are all found."""
    return "|".join(f"{re.escape(first)}(?={joiners}{_any_of(rests)})" for first, rests in _by_first(tokens)) or "(?!)"


def _escaped_at(text: str, starts: list[int]) -> str:
    cuts = [0, *(start + 1 for start in starts), len(text)]
    return JOINER.join(text[start:end] for start, end in itertools.pairwise(cuts))


def _by_first(words: list[str]) -> list[tuple[str, list[str]]]:
    return [(first, [word[1:] for word in group]) for first, group in itertools.groupby(words, lambda word: word[0])]


def _any_of(words: list[str]) -> str:
    """A pattern for sorted words, as a trie: some tokenizers have a thousand special tokens."""
    if not words[0]:
        return ""
    if len(words) == 1:
        return re.escape(words[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _by_first(words))})"
