"""Escapes control tokens in a client's text, so that the model reads them as plain text.

A token is escaped by inserting a word joiner (U+2060) after its first character. That needs no tokenizer, so it works
with every backend. The joiner is removed again from the model's output. A token that the client already typed with
joiners gets one more, so that it too comes back as typed.

A template can also turn a client's text into a token, by adding brackets or by removing a part of the text. Escaping
therefore has two steps. Before rendering, `mark` escapes complete tokens and inserts a mark, a random number, into any
text that could become part of a token. After rendering, `finish` escapes each token that contains a mark, and removes
all marks.

The tags around a tool result, such as <tool_response>, are escaped only inside results, because system prompts explain
them. Results therefore have an escaper of their own, with more tokens and a different mark.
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

# Templates compare a schema's keys and values with these words, so they are never marked.
_KEYWORDS = frozenset({"type", "name", "description", "properties", "required", "items", "enum", "default", *TYPES})
# A complete tag, such as </think>, is not marked: a template may search for it, and it cannot begin another token.
_REST_OF_TAG = r"(?:/?[\w:|｜▁-]{1,64}[>\]])"


class TokenEscaper:
    """Escapes `tokens` in a prompt, and recognises their escaped spellings in the model's output.

    `also_restored` are the tokens that another escaper escapes in other parts of the same prompt. Their escaped
    spellings are recognised too.
    """

    def __init__(self, tokens: Iterable[str], also_restored: Iterable[str] = ()) -> None:
        tokens = sorted(tokens)
        restored = sorted({*tokens, *also_restored})
        groups = _by_first(sorted({spelling for token in restored for spelling in _json_spellings(token)}))
        self._mark = new_mark()
        self._token = re.compile(_starts(tokens, joiners=""))
        self._first_characters = [first for first, _ in groups]
        # Every restored token loses one joiner in the output, so a token that was typed with joiners must gain one
        # here.
        spelled = f"{_starts(tokens, joiners='')}|{_starts(restored, joiners=f'{JOINER}{{1,64}}')}"
        self._token_beginning = re.compile(
            f"({spelled})|[{re.escape(''.join(self._first_characters)) or chr(0)}](?!{_REST_OF_TAG})"
        )
        self.tokens = frozenset(tokens)
        self._longest = max(map(len, tokens), default=0)
        self._endings = "".join(f"{token[1:]}\0" for token in tokens)
        self._last_character = re.compile(f"[{re.escape(''.join({token[-1] for token in tokens})) or chr(0)}]")
        self._bare_words = frozenset(re.sub(r"^\W+|\W+$", "", token) for token in tokens) - _KEYWORDS
        # Inside a call's arguments, the model may write the joiner as a JSON escape. The rest of the token is matched
        # by a look-ahead, because its last character may begin another token.
        self.escaped = Markers(
            token=[
                Pattern(rf"{regex.escape(first)}(?:{JOINER}|\\u2060){JOINER}{{0,64}}+(?={_any_of(rests)})", first)
                for first, rests in groups
            ]
        )

    def mark(self, text: str, characters_left: int) -> str:
        """Escape the complete tokens in the text, and mark whatever could become part of a token.

        Raise a context overflow error if the result could be longer than `characters_left`.
        """
        beginnings = sum(map(text.count, self._first_characters))
        if len(text) + beginnings * len(self._mark) > characters_left:
            message = f"The request holds more than {MAX_CHARACTERS:,} characters of text, which exceeds the context"
            raise RequestError(message, code=OVERFLOW, param="messages")
        if beginnings:
            text = self._token_beginning.sub(self._escaped_or_marked, text)
        elif text.isalnum() and text not in self._bare_words and not self._last_character.search(text):
            return text  # This is the fast path: most keys and many values are plain words.
        # The template's own brackets can complete a token if the text begins with the token's ending, or is its middle.
        start = len(text) - len(text.lstrip()) if text[:1].isspace() else 0
        head = text[start : start + self._longest]
        if any(f"{head[: last.end()]}\0" in self._endings for last in self._last_character.finditer(head)):
            return text[:start] + self._mark + text[start:]
        if len(head) < self._longest or text[start + self._longest :].isspace():
            stripped = head.rstrip()
            if stripped and (
                stripped in self._bare_words or (not stripped.replace("_", "").isalnum() and stripped in self._endings)
            ):
                return text[: start + len(stripped)] + self._mark + text[start + len(stripped) :]
        return text

    def finish(self, prompt: str) -> str:
        """Escape each token in the rendered prompt that contains a mark, and remove the marks."""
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
        """Escape every control token except the format's own `markers`, so that model output can go into a prompt."""
        own = tuple(markers)
        return _escaped_at(
            text, [hit.start() for hit in self._token.finditer(text) if not text.startswith(own, hit.start())]
        )

    def _escaped_or_marked(self, beginning: re.Match[str]) -> str:
        checkpoint()
        return beginning[0] + (JOINER if beginning[1] else self._mark)


class RequestEscaper:
    """Applies `TokenEscaper.mark` to one request's values before rendering, and limits their total size."""

    def __init__(self, escaper: TokenEscaper) -> None:
        self._escaper, self._characters_left = escaper, MAX_CHARACTERS

    def __call__(self, value: Any) -> Any:
        """Return a copy of a JSON value, with its strings and keys marked."""
        self._characters_left -= 1
        checkpoint()
        if isinstance(value, str):
            return self.mark_with(self._escaper, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [*map(self, value)] if isinstance(value, list) else value

    def mark_with(self, escaper: TokenEscaper, text: str) -> str:
        """Mark the text with the given escaper, and count it towards this request's size limit."""
        text = escaper.mark(text, self._characters_left) if text else text
        self._characters_left -= len(text)
        return text


def new_mark() -> str:
    """Return a random number that no client can guess.

    Digits pass unchanged through filters, escapes and tokenizers.
    """
    return str(secrets.randbelow(9 * 10**15) + 10**15)


def restore(escaped: str) -> str:
    """Remove the added joiner from the beginning of an escaped token, as matched by `TokenEscaper.escaped`."""
    return escaped[0] + (escaped[2:] if escaped[1] == JOINER else escaped[1:].removeprefix("\\u2060"))


def _json_spellings(token: str) -> set[str]:
    """Return the token, and each way in which JSON can spell the part after its first character."""
    rests = {token[1:], *(json.dumps(token[1:], ensure_ascii=ascii)[1:-1] for ascii in (False, True))}
    return {token[0] + spelling for rest in rests for spelling in (rest, rest.replace("/", "\\/"))}


def _starts(tokens: list[str], *, joiners: str) -> str:
    """Return a pattern that consumes only a token's first character, so that overlapping tokens are all found."""
    return "|".join(f"{re.escape(first)}(?={joiners}{_any_of(rests)})" for first, rests in _by_first(tokens)) or "(?!)"


def _escaped_at(text: str, starts: list[int]) -> str:
    """Escape the tokens that begin at these offsets."""
    cuts = [0, *(start + 1 for start in starts), len(text)]
    return JOINER.join(text[start:end] for start, end in itertools.pairwise(cuts))


def _by_first(words: list[str]) -> list[tuple[str, list[str]]]:
    """Group sorted words by their first character. Each group lists the words without that character."""
    return [(first, [word[1:] for word in group]) for first, group in itertools.groupby(words, lambda word: word[0])]


def _any_of(words: list[str]) -> str:
    """Return a pattern for sorted words.

    It is built as a trie, since some tokenizers have a thousand special tokens.
    """
    if not words[0]:
        return ""
    if len(words) == 1:
        return re.escape(words[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _by_first(words))})"
