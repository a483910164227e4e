"""Logprobs spell out their tokens, so those of hidden reasoning are not sent."""

import pytest

from tests.support.calls import ask, save, written
from toolcall_proxy.core.completion import Delta, Logprob
from toolcall_proxy.core.events import Logprobs, Text
from toolcall_proxy.generation.holdback import PendingLogprobs

ANSWERS = {
    "qwen3_xml": "<think>\nSECRET plan.\n</think>\n\nVisible.",
    "hermes": "<think\nSECRET plan.</think>Visible.",  # Half an opener is held until its closer comes.
    "glm47": f"<think>{written(save(body='SECRET'), parser='glm47')} No.</think>Visible.",
    "gpt_oss": "<|channel|>commentary<|message|>Visible.<|end|><|start|>assistant<|channel|>analysis<|message|>SECRET",
}


@pytest.mark.parametrize("parser", ANSWERS)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("per_read", [1, 100])
def test_hidden_reasoning_stays_out_of_the_logprobs(parser, stream, per_read):
    def spelled(**options):
        outcome = ask([*ANSWERS[parser]], parser=parser, logprobs=True, stream=stream, per_read=per_read, **options)
        return "".join(entry["token"] for entry in outcome.answer.logprobs)

    assert spelled() == ANSWERS[parser]
    hidden = spelled(include_reasoning=False)
    assert "Visible." in hidden
    assert not set("SECRET") & set(hidden)


def spelled_by(outcome):
    return [entry["token"] for entry in outcome.answer.logprobs]


def test_only_the_tokens_that_overlap_hidden_reasoning_are_dropped():
    pieces = ["<think>", "SE", "CRET<", "/think>", "Visible", "."]
    outcome = ask(pieces, logprobs=True, include_reasoning=False)
    assert spelled_by(outcome) == ["<think>", "/think>", "Visible", "."]


def test_logprobs_are_sent_with_the_text_that_they_spell():
    outcome = ask(["One", " two"], logprobs=True, include_reasoning=False)
    assert [[type(event) for event in batch] for batch in outcome.batches[:2]] == [[Logprobs, Text]] * 2


@pytest.mark.parametrize(
    ("tokens", "kept"), [(["ab", "cd", "ef"], ["ab"]), (["ab", "\ufffd", "ef"], ["ab", "\ufffd", "ef"])]
)
def test_the_tokens_of_one_delta_have_their_own_places_only_if_they_spell_its_text(tokens, kept):
    pending = PendingLogprobs(0)
    pending.add(10, Delta("abcdef", tuple(Logprob(token, -1) for token in tokens)))
    pending.rewind(12)
    (event,) = pending.take(None)
    assert [entry["token"] for entry in event.entries] == kept
