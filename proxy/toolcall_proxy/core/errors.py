"""The two kinds of expected failure: a request's, and the set-up's."""

from collections.abc import Iterable
from difflib import get_close_matches

from msgspec import ValidationError

OVERFLOW = "context_length_exceeded"  # the error code on which agents shorten their history
WITHHELD = "backend_withheld_text"  # the backend generated text that it did not send


class RequestError(Exception):
    """A request failed. Each dialect writes this in its own error shape."""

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
        self.retry_after = retry_after  # seconds; sent with a failure that may pass
        # The backend's own message, by which an adapter tells errors apart. It may hold a key, so it is never shown.
        self.backend_text = ""


class Outage(RequestError):
    """The backend is down or loading, so a request may wait for it."""


class StreamBroken(RequestError):
    """The backend took the request and failed in answering it, so the answer may be resumed."""


class SetupError(Exception):
    """A setting, template or format file is wrong. The message names the cause and the fix."""


def half_call_error(*, cut: bool, after_a_call: bool) -> RequestError:
    """Ends a stream that has sent a part of a call, since many clients would run that part.

    Clients retry a 502. That cannot help a cut call, and would run an earlier call twice, so those get a 400.
    """
    if cut:
        message = "The tool call was cut off at the output limit and was not run. Raise max_tokens or ask for less."
        return RequestError(message, code="tool_call_cut")
    message = "The model's tool call was malformed and was not run."
    return RequestError(message, status=400 if after_a_call else 502, code="malformed_tool_call")


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence that refuses `word`: the nearest right name, if one is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def problem_and_place(error: ValidationError) -> tuple[str, str]:
    """msgspec gives both in one text. The place is empty for the whole value."""
    problem, _, place = str(error).replace("`", "'").partition(" - at '")
    return problem, place.strip("$.'")
