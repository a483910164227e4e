"""Feeding one generation's deltas into the text, for as long as they are wanted."""

from proxy.core.delta import Delta
from proxy.core.events import FinishReason
from proxy.generation.intervention import MISSED, Intervention, allows
from proxy.generation.logprobs import PendingLogprobs
from proxy.generation.rules.loops import is_looping, runs_away
from proxy.generation.rules.thinking import thinking_budget, thinking_loop
from proxy.generation.state import TurnState
from proxy.generation.text import TurnText
from proxy.generation.transcript import Generation

_WATCH_CHARACTERS = 500  # written between two runs of the rules that watch a generation


class Feeder:
    """`text` is the version of the turn that the model writes into. It ends where the step keeps it."""

    def __init__(self, state: TurnState, step: Intervention, text: TurnText, logprobs: PendingLogprobs) -> None:
        self._state, self._step, self.text = state, step, text
        room, cap = min(state.tokens_left, step.max_tokens or state.tokens_left), state.limits.constrained_tokens
        capped = bool(cap and cap < room and step.constraint.schema and allows(state.chat, "resume"))
        self.generation = Generation(step, cap if cap and capped else room, capped, kept=step.live)
        state.transcript.append(self.generation)
        self.text.feed(step.add + step.constraint.prefill)
        self.logprobs = logprobs if step.live else PendingLogprobs(state.prompt.plan.top_logprobs)
        self.interruption: Intervention | None = None  # what a rule wants done in place of this generation's rest
        self._cut: int | None = None
        self._reason: FinishReason = "length"
        self._reasoning = self.text.parser.reasoning
        self._watch_at = 0

    def feed(self, deltas: list[Delta]) -> bool:
        """Whether more is wanted. No deltas means the end of the stream."""
        generation, text = self.generation, self.text
        for delta in deltas:
            if delta.finish or delta.usage:
                self._reason, generation.usage = delta.finish or self._reason, delta.usage or generation.usage
            if delta.text and generation.events >= generation.room:  # some engines overshoot
                self._end("length")
                return False
            if delta.logprobs or delta.ids:
                self.logprobs.add(text.length, delta)
            if delta.text:
                generation.events += 1
                text.feed(delta.text)
                if text.finish or self._has_enough():
                    return False
        if not deltas:
            self._end(self._reason)
        return bool(deltas)

    def note_written(self) -> None:
        self.generation.written = self.generation.written or self.text.raw[self._step.keep :]

    def result(self) -> TurnText | None:
        """The text that a copy leads to. None for a try that did not bring the part that was wanted."""
        step, text, old = self._step, self.text, self._state.text
        if step.finish:
            text.end(step.finish)
            return text
        if self._cut is None and text.finish and text.finish.reason != "length":
            self._cut = step.until(text) if step.until else text.length
        if self._cut is None or self._cut < step.keep:
            return None
        self.generation.written = written = text.raw[step.keep : self._cut] + step.close
        rest = "" if step.resume is None else old.raw[step.resume :]
        return old.finished_version(old.raw[: step.keep] + written + rest)

    def _end(self, reason: FinishReason) -> None:
        generation = self.generation
        generation.finish = reason
        if reason == "stop":
            self.text.feed(self._step.constraint.suffix)
        if not (reason == "length" and generation.capped and generation.tokens >= generation.room):
            self.text.end(reason)

    def _has_enough(self) -> bool:
        """Looks at the text after a token."""
        state, text = self._state, self.text
        if self._reasoning or text.parser.reasoning:
            self._reasoning = text.parser.reasoning
            self.generation.reasoning_events += 1
            self.interruption = thinking_budget(state) if self._step.live else None
        if self._step.until:
            self._cut = self._step.until(text)
        if text.length >= self._watch_at and self._cut is None and not self.interruption:
            free = state.limits.max_held - text.parser.held
            self._watch_at = text.length + min(free + 1, _WATCH_CHARACTERS)
            if free < 0:
                text.end("length")
                return True
            if self._step.live:
                self.interruption = thinking_loop(state)
                return self.interruption is not None or is_looping(state)
            if runs_away(text):
                self._cut = MISSED
        return self._cut is not None or self.interruption is not None
