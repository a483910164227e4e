"""Tracks the Markdown that sets a call apart as an example: an indented block, a blockquote or a quotation."""

import re
from typing import NamedTuple

_CODE_INDENTS = ("    ", "\t")
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")
_CLOSING_QUOTES = {'"': '"', "“": "”", "„": "“", "«": "»", "「": "」", "『": "』"}
# These are also apostrophes, so they open a quotation only directly before the call.
_CLOSING_SINGLE_QUOTES = {"'": "'", "‘": "’"}
_QUOTE = re.compile(f"[{''.join({*_CLOSING_QUOTES, *_CLOSING_QUOTES.values()})}]")


class Paragraph(NamedTuple):
    line: str = ""  # The first characters of the current line.
    last: str = ""  # The last character.
    awaited_quote: str = ""

    def after(self, text: str) -> "Paragraph":
        """The state after more prose. A run of whitespace must come in one piece."""
        _, newline, line = text.rpartition("\n")
        *earlier, paragraph = _BLANK_LINE.split(text)
        awaited = "" if earlier else self.awaited_quote
        for quote in _QUOTE.findall(paragraph):
            awaited = "" if quote == awaited else awaited or _CLOSING_QUOTES.get(quote, "")
        return Paragraph((line if newline else self.line + line)[:4], text[-1:] or self.last, awaited)

    @property
    def indented(self) -> bool:
        return self.line.startswith(_CODE_INDENTS)

    @property
    def in_blockquote(self) -> bool:
        return self.line.lstrip(" ").startswith(">")

    @property
    def closing_quote(self) -> str:
        """The mark that would end the open quotation. Empty if none is open."""
        return self.awaited_quote or _CLOSING_SINGLE_QUOTES.get(self.last, "")

    @property
    def begins_quotation(self) -> bool:
        return bool(self.closing_quote) and self.last in _CLOSING_QUOTES | _CLOSING_SINGLE_QUOTES
