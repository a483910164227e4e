"""Reads JSON, Python literals and bare-key notation, and writes strict JSON as it goes.

Bare-key notation is like JSON, but keys have no quotes and a special token quotes the strings. Text that is already
JSON passes through byte for byte, with its spacing, its escapes and the spelling of its numbers.
"""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from json.encoder import encode_basestring

from toolcall_proxy.core.events import RepairKind
from toolcall_proxy.parsing.lexer.patterns import (
    END,
    NAME,
    SPACE,
    Hit,
    Markers,
    Next,
    Pattern,
    exactly,
)
from toolcall_proxy.parsing.lexer.scanner import Reader, Scanner, Sink, discard
from toolcall_proxy.parsing.recovery.value_checks import first_unusual_escape, judge_escapes

MAX_DEPTH = 100


_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CLOSE = [Pattern(r"[}\])]")]
_WORD = [Pattern(r"[\w.+-]{1,1000}+")]
_JSON_WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX = "[0-9a-fA-F]"
# Half a surrogate pair is not a character, and could be neither validated nor sent on.
_UNICODE_ESCAPE = (
    rf"\\u(?:[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|[dD][0-7]{_HEX}{{2}}|[0-9a-ce-fA-CE-F]{_HEX}{{3}})"
)

AFTER_ITEM = Next(comma=[","], close=_CLOSE)
COLON = Next(colon=[":"])
AT_END = Next(end=[END])
LINE_END = Markers(end=[Pattern(r"[ \t\r]{0,100}+\n")])
PYTHON_CALL = Pattern(rf"(?P<name>{NAME}+)\(")
# A keyword argument of a Python call, with its equals sign.
KEYWORDS = Next(close=_CLOSE, bare_key=[Pattern(rf"(?P<key>[\w$@.-]{{1,256}}+){SPACE}=")])
# A key in bare-key notation, with its colon or equals sign.
BARE_KEY = (
    rf"(?P<key>[\w$@.-]{{1,256}}+){SPACE}=(?!\w{{1,64}}+:)"
    rf"|(?P<key>[^\s:,{{}}\[\]<\"'][^\n:,{{}}<]{{0,255}}+){SPACE}:"
)

_IN_JSON_STRING = Markers(
    quote=['"'],
    escape=[Pattern(_UNICODE_ESCAPE)],
    control=[Pattern(r"[\x00-\x1f]")],
    lone_surrogate=[Pattern(rf"\\u{_HEX}{{4}}")],
    rare_escape=[Pattern(r"\\[bf]")],
    unknown_escape=[Pattern(r"\\(?=[\s\S])")],
)
# This trigger lets simple escapes stay on the fast path, since a third of the deltas in source code hold an escape.
_IN_JSON_STRING.trigger = re.compile(
    r'[^"\\\x00-\x1f]*+(?:\\["\\/nrt][^"\\\x00-\x1f]*+)*(["\x00-\x1f]|\\(?!["\\/nrt]))'
).match


def _in_python_string(quote: str) -> Markers:
    number = rf"\\(?:x{_HEX}{{2}}|U{_HEX}{{8}}|[0-7]{{1,3}}+|N\{{[A-Za-z0-9 -]{{1,100}}+\}})"
    return Markers(
        quote=[exactly(quote)],
        escape=[Pattern(_UNICODE_ESCAPE, "\\")],
        numeric_escape=[Pattern(number, "\\")],
        letter_escape=[Pattern(r"\\[\s\S]", "\\")],
    )


class Malformed(Exception):
    """Raised by a reader when text that began like a call cannot be read as a call."""


class Notation:
    """The tokens of one notation for literals."""

    def __init__(self, strings: dict[str, Markers], *, lenient: bool, bare_key: str = "") -> None:
        self.strings = strings  # For each quote, the markers that count inside it.
        self.lenient = lenient  # Python's literals are part of the notation, and do not count as a repair.
        self._values = {
            "quote": [*map(exactly, strings)],
            "open": [Pattern(r"[{\[(]")],
            "close": _CLOSE,
            "word": _WORD,
        }
        self.value = Next(**self._values)
        self.key = Next(quote=self._values["quote"], close=_CLOSE, bare_key=[Pattern(bare_key)] if bare_key else [])
        self.colon = COLON
        self.after_item = AFTER_ITEM


class BareKeys(Notation):
    """Bare-key notation. Models often get its punctuation wrong, so it accepts more than JSON does."""

    def __init__(self, quote: str, closers: tuple[str, ...]) -> None:
        super().__init__({quote: Markers(quote=[exactly(quote)])} | _PYTHON_STRINGS, lenient=True, bare_key=BARE_KEY)
        self.value = Next(**self._values, other=[Pattern("[^,]")])
        self.colon = Next(colon=[":", "="])
        next_key = Pattern(rf"[\w$@.-]{{1,256}}+{SPACE}[:=]")
        self.after_item = Next(comma=[","], close=_CLOSE, member=[next_key], item=[exactly(quote), "{"])
        self.unquoted = Markers(quote=[exactly(quote)], closer=closers)


_PYTHON_STRINGS = {quote: _in_python_string(quote) for quote in ('"""', "'''", '"', "'")}
JSON = Notation({'"': _IN_JSON_STRING, "'": _PYTHON_STRINGS["'"]}, lenient=False)
_QUOTES = {quote: Markers(quote=[exactly(quote)]) for quote in "\"'"}
PYTHON = Notation(_PYTHON_STRINGS, lenient=True, bare_key=rf"(?P<key>-?[0-9]{{1,64}}+){SPACE}:")
bare_key_notation = functools.cache(BareKeys)


@dataclass(slots=True)
class LiteralReader:
    """Reads literals in one notation from the scanner, and passes their JSON to `write`."""

    scan: Scanner
    notation: Notation
    write: Sink
    repair: Callable[[RepairKind], object]
    # This is called with the start of a string and the position of an ambiguous place in it.
    ambiguous: Callable[[int, int], object] = lambda start, position: None
    # This reads an unescaped string at the given depth, including its closing quote. If it is None, the first quote
    # ends the string.
    read_raw: Callable[[Sink, int], Reader[object]] | None = None
    _has_python: bool = False
    # A string had single quotes, so the escapes in all later strings are read as Python's too.
    _single_quoted: bool = False

    def expect(self, markers: Markers) -> Reader[Hit]:
        """Reads one of the markers, and raises Malformed if none comes next."""
        hit = yield from self.scan.peek(markers)
        if not hit:
            raise Malformed
        self.scan.take(hit)
        return hit

    def value(self, depth: int = 0, token: Hit | None = None) -> Reader[None]:
        """Reads one value. `token` is its first token, if that has already been read."""
        token = token or (yield from self.expect(self.notation.value))
        space, kind = token[1], token.lastgroup
        if kind in ("word", "other"):
            yield from self._unquoted(token)
        elif kind == "quote":
            self.write(space + '"')
            yield from self.string(token["quote"], self.write, depth)
            if depth and not (yield from self.scan.peek(self.notation.after_item)):
                # The closing quote was a stray quote. The string stays open, so that a retry can continue it.
                raise Malformed
            self.write('"')
        elif kind == "close" or depth >= MAX_DEPTH:
            raise Malformed
        elif token["open"] == "{":
            self.write(space + "{")
            yield from self.members("}", self.notation.key, lambda _: self.value(depth + 1), lambda key, quoted: key)
            self.write("}")
        else:
            if token["open"] == "(":
                self._note_python()
            self.write(space + "[")
            yield from self._items(_CLOSERS[token["open"]], depth + 1)
            self.write("]")

    def members(
        self,
        closer: str,
        keys: Markers,
        read_value: Callable[[str], Reader[None]],
        resolve_key: Callable[[str, bool], str],
    ) -> Reader[None]:
        """Reads an object's members and its closing bracket, and writes neither of the brackets.

        `resolve_key` is given each key and whether it stood in quotes, and returns the key to write.
        """
        scan, comma = self.scan, ""
        token: Hit | None
        while (token := (yield from self.expect(keys))).lastgroup != "close":
            if token.lastgroup == "bare_key":
                key, colon = resolve_key(token["key"].rstrip(), False), token[0][-1]
                self.write(f"{comma}{token[1]}{encode_basestring(key)}:")
            else:
                written = yield from self.quoted(token)
                if (key := resolve_key(spelt := unescape(written), True)) != spelt:
                    written = escape(key)
                colon = (yield from self.expect(self.notation.colon))[0]
                self.write(f'{comma}{token[1]}"{written}"{colon[:-1]}:')
            if colon[-1] == "=" and keys is not KEYWORDS:
                self.repair("loose_punctuation")
            yield from read_value(key)
            token = yield from scan.peek(self.notation.after_item)
            if not (comma := self._comma(token, "member")):
                break
        self._close(token, closer, comma)

    def quoted(self, token: Hit) -> Reader[str]:
        """Reads the string that `token` opens, and returns it escaped for JSON, without quotes."""
        pieces: list[str] = []
        yield from self.string(token["quote"], pieces.append)
        return "".join(pieces)

    def string(self, quote: str, write: Sink, depth: int = 0) -> Reader[None]:
        """Reads a string after its opening quote, and writes it escaped for JSON. A key has the depth 0."""
        if depth and self.read_raw and quote not in _PYTHON_STRINGS:
            yield from self.read_raw(lambda text: write(escape(text)), depth)
            return
        if quote != '"' and self.notation is JSON:
            self._note_python()
            self._single_quoted |= quote == "'"
        strings = _PYTHON_STRINGS if self._single_quoted or quote == '"""' else self.notation.strings
        scan, markers, start = self.scan, strings[quote], self.scan.position
        # The text from the first ambiguous escape on is held until the complete string can be judged.
        held: list[str] = []
        unknown, write_through = False, write
        sink = write if markers is _IN_JSON_STRING else lambda text: write(escape(text))
        while hit := (yield from scan.until(markers, sink)):
            kind = hit.lastgroup
            if kind == "lone_surrogate":
                yield from scan.peek(markers)  # This sets `ran_out` if the text merely ended inside the escape.
                break
            if kind == "quote":
                written = scan.text_since(start)
                if "\\" in written and quote in _PYTHON_STRINGS:
                    self._check_escapes(written, start, unknown=unknown, python=markers is not _IN_JSON_STRING)
                if held:
                    write_through("".join(held))
                scan.take(hit)
                if (
                    not written
                    and self.notation is JSON
                    and quote in _QUOTES
                    and (yield from scan.accept(_QUOTES[quote]))
                ):
                    yield from self.string(quote * 3, write_through)
                return
            text = scan.take(hit)
            character = text if kind == "escape" else _character(text)
            unknown |= kind in ("unknown_escape", "letter_escape") and character == text
            if not held and (unknown or character in ("\a", "\b", "\f", "\v")):
                write = held.append
                sink = write if markers is _IN_JSON_STRING else sink
            if kind == "control":
                self.repair("raw_control_character")
            write(text if kind in ("escape", "rare_escape") else escape(character))
        raise Malformed

    def _check_escapes(self, written: str, start: int, *, unknown: bool, python: bool) -> None:
        verdict = judge_escapes(written, unknown=unknown, python=python)
        if verdict == "malformed":
            raise Malformed
        if unknown and not python:
            self.repair("unknown_escape")
        if verdict == "ambiguous":
            self.ambiguous(start, start + first_unusual_escape(written))

    def _unquoted(self, token: Hit) -> Reader[None]:
        """Reads a word such as a number.

        In bare-key notation, any other text is a string that lost its opening quote.
        """
        scan, notation = self.scan, self.notation
        word = self._word(token["word"] or "")
        if word and not isinstance(notation, BareKeys):
            self.write(token[1] + word)
            return
        if not isinstance(notation, BareKeys):
            raise Malformed
        if word and (after := (yield from scan.peek(notation.after_item))) and after.lastgroup != "item":
            self.write(token[1] + word)
            return
        scan.rewind(start := scan.position - len(token[0]) + len(token[1]))
        pieces: list[str] = []
        end = yield from scan.until(notation.unquoted, pieces.append)
        text = "".join(pieces)
        if not end or end.lastgroup != "quote" or text.endswith((":", "=", "[", ",")):  # Such a quote opens a value.
            raise Malformed
        scan.take(end)
        self.repair("missing_quote")
        self.ambiguous(start, start)
        self.write(token[1] + encode_basestring(text))

    def _items(self, closer: str, depth: int) -> Reader[None]:
        comma, count = "", 0
        token: Hit | None
        while (token := (yield from self.expect(self.notation.value))).lastgroup != "close":
            if comma:
                self.write(comma)
            yield from self.value(depth, token)
            count += 1
            token = yield from self.scan.peek(self.notation.after_item)
            if not (comma := self._comma(token, "item")):
                break
        if closer == ")" and count == 1 and not comma:  # In Python, `(1)` is not a tuple.
            raise Malformed
        self._close(token, closer, comma)

    def _comma(self, hit: Hit | None, unseparated: str) -> str:
        """Reads the comma or the closing bracket after an item, and returns the comma, if any.

        A hit of the kind `unseparated` is the next item without its comma, and then a comma is supplied.
        """
        if hit and hit.lastgroup == unseparated:
            self.repair("loose_punctuation")
            if unseparated == "item":  # What looks like the next item may also be a doubled quote.
                self.ambiguous(self.scan.position, self.scan.position)
            return ","
        if not hit or hit.lastgroup not in ("comma", "close"):
            raise Malformed
        text = self.scan.take(hit)
        return text if hit.lastgroup == "comma" else ""

    def _close(self, token: Hit | None, closer: str, comma: str) -> None:
        if not token or token["close"] != closer:
            raise Malformed
        if comma and not self.notation.lenient:
            self.repair("trailing_comma")
        if token[1]:
            self.write(token[1])

    def _word(self, word: str) -> str | None:
        if _JSON_WORD.fullmatch(word):
            return word
        if literal := _PYTHON_WORDS.get(word) or _python_number(word):
            self._note_python()
        return literal

    def _note_python(self) -> None:
        if not self.notation.lenient and not self._has_python:
            self._has_python = True
            self.repair("python_literal")


def escape(text: str) -> str:
    """Escapes text for the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


def unescape(written: str) -> str:
    return json.loads(f'"{written}"') if "\\" in written else written


def to_json(text: str, notation: Notation, repair: Callable[[RepairKind], object] = discard) -> str | None:
    """Converts a complete literal to strict JSON. Returns None if the text is not exactly one literal."""
    scan, pieces = Scanner(), list[str]()

    def read() -> Reader[None]:
        literals = LiteralReader(scan, notation, pieces.append, repair, lambda *_: repair("doubtful_value"))
        with scan.recording():
            yield from literals.value()
        yield from literals.expect(AT_END)

    try:
        scan.start(read())
        scan.feed(text)
        scan.finish()
    except Malformed:
        return None
    return "".join(pieces).strip()


def _python_number(word: str) -> str | None:
    try:
        if re.fullmatch(r"[+-]?(?:[0-9_]+\.[0-9_]*|\.[0-9_]+)(?:[eE][+-]?[0-9]+)?", word):
            return repr(float(word)) if math.isfinite(float(word)) else None
        return str(int(word, 0)) if word.isascii() else None
    except ValueError:
        return None


def _character(escaped: str) -> str:
    """The character that a Python escape stands for. An unknown escape keeps its backslash, as it does in Python."""
    kind, digits = escaped[1:2], escaped[2:]
    try:
        if kind == "N" and digits:
            return unicodedata.lookup(digits[1:-1])
        if kind in ("x", "U") and digits:
            return chr(int(digits, 16)).encode().decode()
        return chr(int(escaped[1:], 8)) if kind and kind in "01234567" else _PYTHON_ESCAPES.get(kind, escaped)
    except (KeyError, ValueError, OverflowError) as error:
        raise Malformed from error
