"""What a backend's stream yields, in no engine's shape."""

from msgspec import Struct

from proxy.core.events import FinishReason, TokenIds, Usage
from proxy.core.wire import Json

# The names that engines and hosted APIs have for a model that ended its turn, or wrote a stop string.
_NATURAL_ENDS = frozenset({"stop", "eos", "eos_token", "end_turn", "stop_sequence", "word", "tool_calls", "tool_use"})


def finish_reason(reported: str | None) -> FinishReason:
    """Translate an engine's reason. An unknown one counts as `length`, since `stop` would complete an open call."""
    return "stop" if reported and reported.lower() in _NATURAL_ENDS else "length"


class Logprob(Struct, frozen=True):
    """The chat API's shape, which llama.cpp and Ollama give too."""

    token: str = ""
    logprob: float | None = None
    bytes: tuple[int, ...] | None = None
    top_logprobs: tuple["Logprob", ...] = ()

    def entry(self, alternatives: int | None = None) -> Json:
        """-9999 stands for a probability of zero. Backends may list more alternatives than were asked for."""
        entry = {
            "token": self.token,
            "logprob": -9999.0 if self.logprob is None else self.logprob,
            "bytes": [*(self.token.encode() if self.bytes is None else self.bytes)],
        }
        if alternatives is None:
            return entry
        ranked = sorted((one.entry() for one in self.top_logprobs), key=lambda one: -one["logprob"])
        return entry | {"top_logprobs": ranked[:alternatives]}


class Delta(Struct, frozen=True, gc=False):
    """One event. Until usage comes, each that has text counts as a token."""

    text: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish: FinishReason | None = None
    usage: Usage | None = None
    ids: TokenIds | None = None
