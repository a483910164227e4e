"""Holds the unread text, and finds markers in it for the readers.

A reader is a generator that tells the scanner which markers it waits for. It is resumed only when more text has
arrived, and it sees a marker only once no further text could change the match. Its result is therefore the same however
the text was split into deltas.
"""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from toolcall_proxy.parsing.lexer.patterns import Finder, Hit, Markers

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

_NAME_LOOKAHEAD = 300  # This is more than the length of the longest tool name.
# Readers may go back over this many times the text's length, plus the allowance. See `Scanner.may_reread`.
_REREAD_FACTOR, _REREAD_ALLOWANCE = 8, 20_000


@dataclass(slots=True)
class Attempt:
    """What `Scanner.attempt` gives to its block."""

    start: int  # The position to which the scanner goes back.
    committed: bool = False

    def commit(self) -> None:
        """Keeps what the block reads, so that the scanner does not go back."""
        self.committed = True


class Scanner:
    """The buffer between a stream of deltas and one reader. A position is an offset in the complete text."""

    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # The length limit ended the text.
        self.ran_out = False  # The text ended at a place where a reader could have used more.
        self._text = ""
        self._at = 0
        self._base = 0  # The position of `_text[0]`.
        self._kept: list[str] = []  # The text before `_text`, which is kept while a reader may go back.
        self.reread = 0  # The total number of characters that readers have gone back over.
        # The furthest position from which a reader has gone back.
        self._furthest = 0
        # The position at which each open recording began, outermost first.
        self._recordings: list[int] = []
        # This is set while all text has been read and the reader waits in `until`. It holds the function that finds the
        # start of a marker, and the sink for the text before it.
        self.idle: tuple[Finder, Sink] | None = None
        self._reader: Reader[object]

    def start(self, reader: Reader[object]) -> None:
        """Runs the reader until it first needs text."""
        self._reader = reader
        next(reader, None)

    def feed(self, text: str) -> None:
        idle = self.idle
        if idle and not idle[0](text):  # No marker can begin in this delta, so the reader is not resumed.
            if self._recordings:
                self._kept.append(text)
            self._base += len(text)
            idle[1](text)
        else:
            self._drop_read_text()
            self._text += text
            self.idle = None
            next(self._reader, None)

    def finish(self, *, truncated: bool = False) -> None:
        """Tells the reader that no more text will come, and lets it run to its end."""
        self.ended, self.truncated = True, truncated
        next(self._reader, None)

    def until(self, markers: Markers, sink: Sink) -> Reader[Hit | None]:
        """Passes text to `sink` up to the next marker, and returns that marker unread, or None at the text's end."""
        while True:
            text = self._text
            stop = start = self._at
            hit = None
            while found := markers.trigger(text, stop):
                stop = found.start(1)
                decided, hit = markers.decide(text, stop)
                if not decided and self.ended:
                    decided, hit = True, markers.match(text, stop, None, False)
                if hit or not decided:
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
        """Returns the marker that comes next, if any, and leaves it unread."""
        while True:
            text, at = self._text, self._at
            nothing_to_match = at == len(text) or (text == "\n" and markers.after_space)
            if not nothing_to_match:
                decided, hit = markers.decide(text, at)
                if decided:
                    return hit
            if self.ended:
                self.ran_out = True
                return markers.match(text, at, None, False)
            yield

    def accept(self, markers: Markers) -> Reader[Hit | None]:
        """Reads and returns the marker that comes next, if any."""
        hit = yield from self.peek(markers)
        if hit:
            self._at = hit.end()
        return hit

    def begins(self, words: Collection[str]) -> Reader[bool]:
        """Whether one of the words comes next, after any whitespace. It waits only while a word can still match."""
        while True:
            ahead = self._text[self._at : self._at + _NAME_LOOKAHEAD]
            text = ahead.lstrip()
            if text and text.startswith(tuple(words)):
                return True
            if self.ended or len(ahead) == _NAME_LOOKAHEAD or not any(word.startswith(text) for word in words):
                return False
            yield

    def take(self, hit: Hit) -> str:
        """Reads a marker that `until` or `peek` left unread, and returns its text."""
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
        """Whether readers are within their budget for backtracking.

        While they are not, optional lookaheads are skipped, which keeps parsing linear.
        """
        return self.reread <= _REREAD_FACTOR * self._furthest + _REREAD_ALLOWANCE

    @contextmanager
    def attempt(self, *, at: int | None = None, keep_ran_out: bool = False) -> Iterator[Attempt]:
        """Backtracks when the block ends, by restoring the position and `ran_out`, unless the block calls `commit`.

        `at` is an earlier position, in an enclosing recording, from which the block reads.
        `keep_ran_out` leaves that flag as the block set it. Use it where more text might have made the attempt succeed,
        so that a call which the length limit interrupted there counts as cut, and not as malformed.
        An exception does not backtrack, because the position then shows where the call broke.
        """
        ran_out = self.ran_out
        with self.recording() as start:
            attempt = Attempt(start)
            if at is not None:
                self.rewind(at)
            yield attempt
            if not attempt.committed:
                self.rewind(start)
                if not keep_ran_out:
                    self.ran_out = ran_out

    @contextmanager
    def recording(self) -> Iterator[int]:
        """Keeps the text from the current position on, and gives that position.

        Inside the block, `rewind` and `text_since` can reach back that far.
        """
        self._recordings.append(self.position)
        try:
            yield self._recordings[-1]
        finally:
            self._recordings.pop()
            if not self._recordings:
                self._kept.clear()

    def rewind(self, position: int) -> None:
        """Moves to another position in the recording. The position may lie ahead, if the scanner has been there."""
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
        """Removes the kept pieces back to the position at least, and returns them joined."""
        kept, needed = self._kept, self._base - position
        first = 0  # If most pieces are needed, as for a long value, taking them all is much faster than counting.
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


def discard(text: str) -> None:
    """The sink for text that a reader skips."""
