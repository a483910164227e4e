"""Passes one generation's deltas to the output, and stops the generation early if a rule says so."""

from toolcall_proxy.core.completion import Delta
from toolcall_proxy.core.events import FinishReason
from toolcall_proxy.generation.actions import Continue, Generation, Retry, TurnState
from toolcall_proxy.generation.holdback import PendingLogprobs
from toolcall_proxy.generation.output import TurnOutput
from toolcall_proxy.generation.rules.runaways import runs_away, thinking_budget, thinking_loop

# A runaway is looked for at multiples of this length, so that the result does not depend on how the stream is cut.
_RUNAWAY_INTERVAL = 2000
_LOOP_INTERVAL = 500  # The characters between two checks for a loop in reasoning.


class Feeder:
    """`output` is the version of the turn that the model writes into. It ends at the action's `keep`."""

    def __init__(
        self, state: TurnState, action: Continue | Retry, output: TurnOutput, logprobs: PendingLogprobs
    ) -> None:
        self._state, self.action, self.output = state, action, output
        self._streams = isinstance(action, Continue)  # A retry's output is held until it is accepted.
        max_tokens, cap = state.tokens_left, state.limits.constrained_tokens
        capped = bool(cap and cap < max_tokens and action.constraint.schema and state.chat.allows("resume"))
        self.generation = Generation(action, cap if cap and capped else max_tokens, capped, kept=self._streams)
        state.transcript.append(self.generation)
        output.feed(action.add + action.constraint.assistant_prefix)
        self.logprobs = logprobs if self._streams else PendingLogprobs(state.prompt.completion.top_logprobs)
        self.interruption: Continue | None = None  # What a rule wants done in place of the rest of this generation.
        self._reason: FinishReason = "length"
        self._was_reasoning = output.parser.reasoning
        self._next_inspection = 0

    def feed(self, deltas: list[Delta]) -> bool:
        """Return whether more deltas are wanted. An empty list means the end of the stream."""
        generation, output = self.generation, self.output
        for delta in deltas:
            tokens = 1
            if delta.finish or delta.usage:
                self._reason, generation.usage = delta.finish or self._reason, delta.usage or generation.usage
                generation.slot = delta.slot
                if delta.usage and not delta.finish:  # A running count, which speculative decoding raises in steps.
                    tokens = max(1, delta.usage.completion - generation.streamed_tokens)
            if delta.text and generation.streamed_tokens >= generation.max_tokens:  # Some engines overshoot.
                self._end("length")
                return False
            if delta.logprobs or delta.ids:
                self.logprobs.add(output.length, delta)
            if not delta.text:
                continue
            generation.streamed_tokens += tokens
            if output.length % _RUNAWAY_INTERVAL + len(delta.text) < _RUNAWAY_INTERVAL:
                output.feed(delta.text)
            else:
                self._feed_until_runaway(delta.text)
            if output.finish or generation.ran_away:
                return False
            if (self._was_reasoning or output.parser.reasoning) and self._is_over_thinking_budget(tokens):
                return False
            if output.length >= self._next_inspection and self._should_stop():
                return False
        if not deltas:
            self._end(self._reason)
        return bool(deltas)

    def record_written_text(self) -> None:
        self.generation.written = self.generation.written or self.output.raw[self.action.keep :]

    def _feed_until_runaway(self, text: str) -> None:
        output, start = self.output, 0
        while start < len(text) and not output.finish and not self.generation.ran_away:
            end = start + _RUNAWAY_INTERVAL - output.length % _RUNAWAY_INTERVAL
            output.feed(text[start:end])
            self.generation.ran_away = end <= len(text) and runs_away(self._state, output)
            start = end

    def _is_over_thinking_budget(self, tokens: int) -> bool:
        """Count an event's tokens as reasoning. The event that closes the reasoning counts too."""
        self._was_reasoning = self.output.parser.reasoning
        self.generation.reasoning_tokens += tokens
        self.interruption = thinking_budget(self._state) if self._streams else None
        return self.interruption is not None

    def _should_stop(self) -> bool:
        """Run the checks that are too costly for every token, and set the length at which they next run."""
        state, output, action = self._state, self.output, self.action
        free = state.limits.max_held - output.parser.held
        if free < 0:
            output.end("length")
            return True
        if isinstance(action, Continue):
            self._next_inspection = output.length + min(free + 1, _LOOP_INTERVAL)
            self.interruption = thinking_loop(state)
            return self.interruption is not None
        # Judging a retry takes a pass over all that it has written, so that happens less often as the retry grows.
        self._next_inspection = output.length + min(free + 1, 1 + (output.length - action.keep) // 8)
        return bool(action.is_futile and action.is_futile(output))

    def _end(self, reason: FinishReason) -> None:
        generation = self.generation
        generation.finish = reason
        if reason == "stop":
            self.output.feed(self.action.constraint.suffix)
        only_reached_cap = reason == "length" and generation.capped and generation.tokens >= generation.max_tokens
        if not only_reached_cap:
            self.output.end(reason)
