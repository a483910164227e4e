"""Logprobs spell out their tokens, so those of hidden reasoning are not sent."""

import pytest

from tests.support.calls import ask, save, written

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
