"""Decodes JSON from clients within limits on its nesting and its number of values. Later stages rely on both."""

import gc
import gzip
import io
import re
import zlib
from typing import Any

import msgspec

from toolcall_proxy.core.errors import RequestError

Json = dict[str, Any]
Schema = dict[str, Any]

MAX_NESTING = 128
SMALL_BYTES = 1 << 20  # A body of this size decodes quickly, whatever it holds.
# Decoding blocks the event loop for a time that grows with these counts. No model's context holds as much.
MAX_VALUES = 150_000
MAX_WIDE_BYTES = 10_000_000  # Bytes in strings that are not ASCII, which take up to four times the memory.
# Characters inside strings count too, because the arguments of every past call are JSON strings that get decoded later.
MAX_BRACKETS = 400_000
MAX_COMMAS = 1_000_000
MAX_BACKSLASHES = 3_000_000
_COUNTED = b",[{\\"
_OTHERS = bytes(range(256)).translate(None, _COUNTED)
_BLOCK = 1 << 16
_ESCAPED_BRACKET = re.compile(rb"\\u00[57][bB]")
_ESCAPE = re.compile(rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


class TooDeep(ValueError):
    pass


class JsonTooLarge(ValueError):
    pass


def decode_json(data: bytes | bytearray | str, max_nesting: int = MAX_NESTING) -> Any:
    """Raises ValueError for anything that is not JSON within the limits."""
    if len(data) > SMALL_BYTES:
        _check_size(data.encode() if isinstance(data, str) else data)
    try:
        value = msgspec.json.decode(data)
    except RecursionError:
        raise TooDeep from None
    if len(data) <= 2 * max_nesting:  # The text is too short to be too deep, as most arguments are.
        return value
    level = [value]
    for _ in range(max_nesting):
        if not (level := gc.get_referents(*level)):  # One C call gives all the items of the next level.
            return value
    if any(isinstance(item, dict | list) for item in level):
        raise TooDeep
    return value


def _check_size(data: bytes | bytearray) -> None:
    counted = _counted_bytes(data)
    commas, escapes = counted.count(b","), counted.count(b"\\")
    brackets = len(counted) - commas - escapes
    if commas + brackets <= MAX_VALUES and len(data) <= MAX_WIDE_BYTES and brackets + escapes <= MAX_BRACKETS:
        return
    if (
        commas > MAX_COMMAS
        or escapes > MAX_BACKSLASHES
        or brackets + len(_ESCAPED_BRACKET.findall(data)) > MAX_BRACKETS
    ):
        raise JsonTooLarge(
            f"over {MAX_BRACKETS:,} opening brackets, {MAX_COMMAS:,} commas or {MAX_BACKSLASHES:,} backslashes"
        )
    parts = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES)
    if len(parts) > 4 * MAX_VALUES or sum(map(b"".join(parts[::2]).count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise JsonTooLarge(f"more than {MAX_VALUES:,} values")
    if sum(len(text) for text in parts[1::2] if not text.isascii() or b"\\u" in text) > MAX_WIDE_BYTES:
        raise JsonTooLarge(f"more than {MAX_WIDE_BYTES:,} bytes in strings that are not ASCII")


def _counted_bytes(data: bytes | bytearray) -> bytes:
    """The commas, opening brackets and backslashes. Blocks that hold none, as in an image, are skipped for speed."""
    starts = (
        at for at in range(0, len(data), _BLOCK) if any(data.find(sign, at, at + _BLOCK) >= 0 for sign in _COUNTED)
    )
    return b"".join(data[at : at + _BLOCK].translate(None, _OTHERS) for at in starts)


def read_body(body: bytes | bytearray, max_nesting: int = MAX_NESTING) -> Any:
    """Decode a request's body. Raises a RequestError that names the problem."""
    body = body.removeprefix(b"\xef\xbb\xbf") if body[:1] == b"\xef" else body
    try:
        try:
            return decode_json(body, max_nesting)
        except msgspec.DecodeError:
            # JavaScript's slice leaves half an emoji in a shortened tool result, and every later turn sends it again.
            return decode_json(_ESCAPE.sub(lambda hit: b"\\ufffd" if hit[1] else hit[0], body), max_nesting)
    except TooDeep:
        raise RequestError(f"body: nested more than {max_nesting} levels deep", code="too_deep") from None
    except JsonTooLarge as error:
        raise RequestError(f"body: {error}", status=413, code="request_too_large") from None
    except ValueError as error:
        raise RequestError(f"body: not valid JSON in UTF-8 ({error})", code="invalid_json") from error


def unzipped(body: bytes | bytearray, max_bytes: int) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(f"body: not valid gzip ({error})", code="invalid_json") from error
    if len(data) > max_bytes:
        raise too_large(max_bytes)
    return data


def too_large(max_bytes: int) -> RequestError:
    return RequestError(f"The request body is larger than {max_bytes} bytes", status=413, code="request_too_large")
