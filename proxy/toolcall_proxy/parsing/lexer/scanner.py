"""Holds the unread text, and finds markers in it for the readers.

A reader is a generator that says which markers it waits for. It is resumed only when more text has come, and it
sees a marker only once no further text could change that. So its result is the same however the text was cut.
"""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

from toolcall_proxy.parsing.lexer.patterns import Finder, Hit, Markers

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

_AHEAD = 300  # More than the longest name.
_SHORT = 80  # A tag is mostly one token, so the same short texts come again and again, and their matches are cached.
_CONCURRENT = False  # Otherwise `regex` releases the GIL for each match, which makes a short one a quarter slower.
_REREAD_FACTOR, _REREAD_ALLOWANCE = 8, 20_000


class Scanner:
    def __init__(self, position: int = 0) -> None:
        self.ended = False
        self.truncated = False  # The length limit ended the text.
        self.ran_out = False  # The text ended where a reader could have used more.
        self._text = ""
        self._at = 0
        self._base = position  # The position of _text[0].
        self._kept: list[str] = []  # The text before _text, kept while a reader may go back.
        self.reread = 0  # How many characters readers have gone back over, in all.
        self._furthest = 0
        self._recordings: list[int] = []
        self.idle: tuple[Finder, Sink] | None = None  # Set while all is read and the reader only passes text on.
        self._peeked: tuple[Markers | None, str, int, Hit | None] = None, "", 0, None
        self._reader: Reader[object]

    def start(self, reader: Reader[object]) -> None:
        self._reader = reader
        next(reader, None)

    def feed(self, text: str) -> None:
        passing = self.idle
        if passing and not passing[0](text):  # No marker can begin in this delta, so the reader is not resumed.
            if self._recordings:
                self._kept.append(text)
            self._base += len(text)
            passing[1](text)
        else:
            self._drop_read_text()
            self._text += text
            self.idle = None
            next(self._reader, None)

    def finish(self, *, truncated: bool = False) -> None:
        self.ended, self.truncated = True, truncated
        next(self._reader, None)

    def until(self, markers: Markers, sink: Sink) -> Reader[Hit | None]:
        """Passes text to `sink` up to the next marker, which stays unread. None means the end of the text."""
        while True:
            text = self._text
            stop = start = self._at
            hit = None
            while found := markers.trigger(text, stop):
                stop = found.start(1)
                is_tag = text[-1] == ">" and len(text) <= _SHORT
                if is_tag and (seen := markers.seen.get((text, stop))):
                    hit = seen[0]
                elif text[stop] in markers.whole or not markers.undecided(text, stop, None, _CONCURRENT, True):
                    hit = markers.match(text, stop, None, _CONCURRENT)
                    if is_tag:
                        markers.remember(text, stop, hit)
                elif self.ended:
                    hit = markers.match(text, stop, None, _CONCURRENT)
                else:
                    break
                if hit:
                    break
                stop += 1
            else:
                stop = len(text)
            self._at = stop
            if stop > start:
                sink(text[start:stop])
            if hit:
                return hit
            if self.ended:
                self.ran_out = True
                return None
            if stop == len(text):
                self._drop_read_text()
                self.idle = markers.trigger, sink
            yield

    def peek(self, markers: Markers) -> Reader[Hit | None]:
        """The marker that comes next, which stays unread."""
        last, text, at, hit = self._peeked
        if last is markers and at == self._at and text is self._text:  # Readers often repeat a question.
            return hit
        while True:
            text, at = self._text, self._at
            is_tag = len(text) <= _SHORT and text[-1:] == ">"
            if is_tag and (seen := markers.seen.get((text, at))):
                hit = seen[0]
                break
            if markers.final and (hit := markers.match(text, at, None, _CONCURRENT)) and hit.lastgroup in markers.final:
                break
            waits = at == len(text) or (text == "\n" and markers.after_space)
            if not waits and not markers.undecided(text, at, None, _CONCURRENT, True):
                hit = markers.match(text, at, None, _CONCURRENT)
                if is_tag:
                    markers.remember(text, at, hit)
                break
            if self.ended:
                self.ran_out = True
                return markers.match(text, at, None, _CONCURRENT)
            yield
        self._peeked = markers, text, at, hit
        return hit

    def accept(self, markers: Markers) -> Reader[Hit | None]:
        """Reads the marker that comes next."""
        hit = yield from self.peek(markers)
        if hit:
            self._at = hit.end()
        return hit

    def begins(self, words: Collection[str]) -> Reader[bool]:
        """Whether one of the words comes next, after any whitespace. It waits only while one still may."""
        while True:
            ahead = self._text[self._at : self._at + _AHEAD]
            text = ahead.lstrip()
            if text and text.startswith(tuple(words)):
                return True
            if self.ended or len(ahead) == _AHEAD or not any(word.startswith(text) for word in words):
                return False
            yield

    def take(self, hit: Hit) -> str:
        """Reads the marker that `until` or `peek` left unread."""
        text = hit[0]
        self._at += len(text)
        return text

    @property
    def position(self) -> int:
        return self._base + self._at

    @property
    def cut(self) -> bool:
        """Whether the length limit kept a reader from the text that it needed."""
        return self.truncated and self.ran_out

    @property
    def held(self) -> int:
        """How many characters are unread, such as half a marker, or are kept for a reader that may go back."""
        return self._base + len(self._text) - (self._recordings[0] if self._recordings else self.position)

    @property
    def may_reread(self) -> bool:
        """False while readers have gone back too much. Optional lookaheads then stop, which keeps parsing linear."""
        return self.reread <= _REREAD_FACTOR * self._furthest + _REREAD_ALLOWANCE

    @contextmanager
    def recording(self) -> Iterator[int]:
        """Inside this block, `rewind` and `text_since` reach back to the position that it gives."""
        self._recordings.append(self.position)
        try:
            yield self._recordings[-1]
        finally:
            self._recordings.pop()
            if not self._recordings:
                self._kept.clear()

    def rewind(self, position: int) -> None:
        """Moves to another position in the recording. It may lie ahead, if the scanner has been there."""
        here = self._base + self._at
        if position < here:
            self.reread += here - position
            self._furthest = max(self._furthest, here)
        if position < self._base:
            restored = self._pop_kept(position)
            self._text, self._base = restored + self._text, self._base - len(restored)
        self._at = position - self._base

    def text_since(self, position: int) -> str:
        if position >= self._base:
            return self._text[position - self._base : self._at]
        self._kept.append(restored := self._pop_kept(position))
        return restored[position - self._base :] + self._text[: self._at]

    def _pop_kept(self, position: int) -> str:
        """Removes and joins the kept pieces, back to the position at least."""
        kept, needed = self._kept, self._base - position
        first = 0  # If most of them are needed, as for a long value, taking all is much faster than counting.
        if needed < position - self._recordings[0]:
            first = len(kept)
            while needed > 0:
                first -= 1
                needed -= len(kept[first])
        restored = "".join(kept[first:])
        del kept[first:]
        return restored

    def _drop_read_text(self) -> None:
        if self._at:
            if self._recordings:
                self._kept.append(self._text[: self._at])
            self._base += self._at
            self._text = self._text[self._at :]
            self._at = 0
