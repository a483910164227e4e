"""The two kinds of expected failure: a request that fails, and a set-up that is wrong."""

from collections.abc import Iterable
from difflib import get_close_matches

from msgspec import ValidationError

OVERFLOW = "context_length_exceeded"  # Agents shorten their history when they get this code.
WITHHELD = "backend_withheld_text"  # The backend generated text that it did not send.


class RequestError(Exception):
    """A request failed. Each API writes this in its own shape for errors."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after  # In seconds. It is sent if the failure may be temporary.
        # The backend's own message, by which an adapter tells errors apart. It may hold a key, so it is never shown.
        self.backend_text = ""


class Outage(RequestError):
    """The backend is down or loading, so a request may wait for it."""


class StreamBroken(RequestError):
    """The backend accepted the request, and its stream then broke, so the answer may be resumed."""


class SetupError(Exception):
    """A setting, template or format file is wrong. The message names the cause and the fix."""


def half_call_error(*, cut: bool, after_a_call: bool) -> RequestError:
    """The error for a stream that has sent part of a call. After a normal finish, many clients would run that part.

    Clients retry a 502. A retry cannot help a truncated call, and would run an earlier call twice, so both get a 400.
    """
    if cut:
        message = "The tool call was cut off at the output limit and was not run. Raise max_tokens or ask for less."
        return RequestError(message, code="tool_call_cut")
    message = "The model's tool call was malformed and was not run."
    return RequestError(message, status=400 if after_a_call else 502, code="malformed_tool_call")


def suggest(word: str, known: Iterable[str]) -> str:
    """A "did you mean" ending for a message that refuses `word`. It is empty if no known name is close."""
    nearest = get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def problem_and_place(error: ValidationError) -> tuple[str, str]:
    """Split msgspec's message into the problem and its JSON path. The path is empty for the top-level value."""
    problem, _, place = str(error).replace("`", "'").partition(" - at '")
    return problem, place.strip("$.'")
