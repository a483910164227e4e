"""Backtracking with `Scanner.attempt`."""

import contextlib

import pytest

from toolcall_proxy.parsing.lexer.patterns import NO_MARKERS, Next
from toolcall_proxy.parsing.lexer.scanner import Scanner, discard


def run(read, text="one two"):
    """Feeds the text to a reader one character at a time, and returns the scanner."""
    scan = Scanner()
    scan.start(read(scan))
    for character in text:
        scan.feed(character)
    scan.finish()
    return scan


@pytest.mark.parametrize(
    ("commit", "keep_ran_out", "position", "ran_out"),
    [(False, False, 0, False), (False, True, 0, True), (True, False, 7, True)],
)
def test_an_attempt_backtracks_unless_it_is_committed(commit, keep_ran_out, position, ran_out):
    def read(scan):
        with scan.attempt(keep_ran_out=keep_ran_out) as attempt:
            yield from scan.until(NO_MARKERS, discard)
            if commit:
                attempt.commit()

    scan = run(read)
    assert (scan.position, scan.ran_out) == (position, ran_out)


def test_an_attempt_may_read_from_an_earlier_position():
    def read(scan):
        with scan.recording() as start:
            yield from scan.accept(Next(word=["one"]))
            with scan.attempt(at=start):
                yield from scan.until(NO_MARKERS, pieces.append)

    pieces = []
    assert run(read).position == len("one")
    assert "".join(pieces) == "one two"


def test_an_exception_leaves_the_scanner_where_the_reader_failed():
    def read(scan):
        with contextlib.suppress(ValueError), scan.attempt():
            yield from scan.accept(Next(word=["one"]))
            raise ValueError

    assert run(read).position == len("one")
