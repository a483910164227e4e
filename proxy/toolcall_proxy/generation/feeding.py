"""Feeds one generation's deltas into the text, for as long as they are wanted."""

from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.events import FinishReason
from toolcall_proxy.generation.actions import Continue, Generation, Retry
from toolcall_proxy.generation.logprobs import PendingLogprobs
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.rules.repetition import runs_away
from toolcall_proxy.generation.rules.thinking_budget import thinking_budget, thinking_loop
from toolcall_proxy.generation.state import TurnState

_WATCH_CHARACTERS = 500  # At most this many are written between two looks at the text.
# A runaway is looked for at multiples of this length, so that the result does not depend on how the stream is cut.
_RUNAWAY_INTERVAL = 2000


class Feeder:
    """`text` is the version of the turn that the model writes into. It ends where the action keeps it."""

    def __init__(self, state: TurnState, action: Continue | Retry, text: TurnOutput, logprobs: PendingLogprobs) -> None:
        self._state, self.action, self.text = state, action, text
        self._is_live = isinstance(action, Continue)
        room, cap = state.tokens_left, state.limits.constrained_tokens
        capped = bool(cap and cap < room and action.constraint.schema and state.chat.allows("resume"))
        self.generation = Generation(action, cap if cap and capped else room, capped, kept=self._is_live)
        state.transcript.append(self.generation)
        self.text.feed(action.add + action.constraint.assistant_prefix)
        self.logprobs = logprobs if self._is_live else PendingLogprobs(state.prompt.completion.top_logprobs)
        self.interruption: Continue | None = None  # What a rule wants done in place of the rest of this generation.
        self._reason: FinishReason = "length"
        self._reasoning = self.text.parser.reasoning
        self._watch_at = 0

    def feed(self, deltas: list[Delta]) -> bool:
        """Whether more is wanted. No deltas means the end of the stream."""
        generation, text = self.generation, self.text
        for delta in deltas:
            if delta.finish or delta.usage:
                self._reason, generation.usage = delta.finish or self._reason, delta.usage or generation.usage
            if delta.text and generation.events >= generation.room:  # Some engines overshoot.
                self._end("length")
                return False
            if delta.logprobs or delta.ids:
                self.logprobs.add(text.length, delta)
            if delta.text:
                generation.events += 1
                if not self._write(delta.text) or text.finish or self._has_enough():
                    return False
        if not deltas:
            self._end(self._reason)
        return bool(deltas)

    def note_written(self) -> None:
        self.generation.written = self.generation.written or self.text.raw[self.action.keep :]

    def _write(self, piece: str) -> bool:
        """False if the text has run away."""
        text, at = self.text, 0
        while len(piece) - at >= (room := _RUNAWAY_INTERVAL - text.length % _RUNAWAY_INTERVAL) and not text.finish:
            text.feed(piece[at : (at := at + room)])
            if runs_away(self._state, text):
                return False
        text.feed(piece[at:])
        return True

    def _end(self, reason: FinishReason) -> None:
        generation = self.generation
        generation.finish = reason
        if reason == "stop":
            self.text.feed(self.action.constraint.suffix)
        if not (reason == "length" and generation.capped and generation.tokens >= generation.room):
            self.text.end(reason)

    def _has_enough(self) -> bool:
        """Looks at the text after a token."""
        state, text, action = self._state, self.text, self.action
        if self._reasoning or text.parser.reasoning:
            self._reasoning = text.parser.reasoning
            self.generation.reasoning_events += 1
            self.interruption = thinking_budget(state) if self._is_live else None
        if text.length < self._watch_at or self.interruption:
            return self.interruption is not None
        free = state.limits.max_held - text.parser.held
        if free < 0:
            text.end("length")
            return True
        if isinstance(action, Continue):
            self._watch_at = text.length + min(free + 1, _WATCH_CHARACTERS)
            self.interruption = thinking_loop(state)
            return self.interruption is not None
        # Judging a retry takes a pass over all that it has written, so the looks become rarer as it grows.
        self._watch_at = text.length + min(free + 1, 1 + (text.length - action.keep) // 8)
        return bool(action.is_futile and action.is_futile(text))
