"""When reasoning has gone on long enough: at its budget, or once it has fallen into an exact loop."""

from proxy.generation.segments import Cause

# A loop is a run that repeats one text at least so often, and is at least so long. Shorter ones may be meant.
_REPEATS = 4
_RUN_CHARACTERS = 2000
_WINDOW_CHARACTERS = 32_000
_LOOK_CHARACTERS = 500
_MAX_CLOSINGS = 3  # in a channel format the model may begin to reason again


class ThinkingLimit:
    def __init__(self, budget: int | None) -> None:
        self._budget = budget if budget is not None and budget >= 0 else float("inf")
        self._tokens = self._closings = 0
        self._window = self._fresh = ""
        self._loops = False

    def add(self, token: str) -> None:
        self._tokens += 1
        self._fresh += token
        if len(self._fresh) >= _LOOK_CHARACTERS:
            self._window, self._fresh = (self._window + self._fresh)[-_WINDOW_CHARACTERS:], ""
            self._loops = _ends_in_loop(self._window)

    def verdict(self) -> Cause | None:
        """Why the open reasoning is to be closed now."""
        if (self._tokens < self._budget and not self._loops) or self._closings >= _MAX_CLOSINGS:
            return None
        cause: Cause = "thinking_loop" if self._loops else "thinking_budget"
        self._closings += 1
        self._window, self._fresh, self._loops = "", "", False
        return cause


def _ends_in_loop(text: str) -> bool:
    """The nearest earlier place of the text's end gives the only period worth trying."""
    end = text[-_RUN_CHARACTERS // 2 :]
    earlier = text.rfind(end, 0, -1)
    period = len(text) - len(end) - earlier
    length = max(_RUN_CHARACTERS, _REPEATS * period)
    return earlier >= 0 and length <= len(text) and text[-length:-period] == text[period - length :]
