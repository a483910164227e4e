"""The public conformance suite, judged by its own checks."""

from collections import Counter

import pytest
from canitoolcall.checks import run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from tests.support.parsing import CATALOGUE, parse
from toolcall_proxy.parsing.parser import start_of

# A fixture has the first of these formats whose text occurs in the name of its model.
FORMATS = {
    "deepseek_v3": "DeepSeek-V3-",
    "deepseek_v31": "DeepSeek-V3.1",
    "deepseek_v32": "DeepSeek-V3.2",
    "deepseek_v41": "DeepSeek-V4.1",
    "deepseek_v4": "DeepSeek-V4",
    "glm45": "GLM-4.5",
    "glm47": "GLM",
    "kimi_k3": "Kimi-K3",
    "kimi_k2": "Kimi",
    "pythonic": "Llama-4",
    "llama3_json": "Llama",
}
FAMILIES = {"qwen3-hermes": "hermes"}


def grade(fixture, family):
    record, model = fixture.to_dict(), fixture.models[0]
    format = CATALOGUE.find(
        next((name for name, part in FORMATS.items() if part in model), FAMILIES.get(fixture.family, fixture.family))
    )
    usual = next((one.default_generation_prompt for one in family.reference_models if one.repo == model), "")
    answer = parse(
        format,
        fixture.raw_output,
        tools={tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in record["tools"]},
        start=start_of(format, record.get("generation_prompt", usual) or ""),
        finish="length" if "truncated" in fixture.tags else "stop",
    )
    result = ParseResult(
        answer.content or None,
        answer.reasoning or None,
        tuple(ParsedToolCall(call.name, call.arguments) for call in answer.calls),
    )
    statuses = {row.status for row in run_checks(fixture, family, Observation(nonstream=result, streams={}))}
    return "fail" if statuses & {Status.FAIL, Status.ERROR} else "soft" if Status.SOFT_PASS in statuses else "strict"


@pytest.mark.slow
def test_the_score_that_the_docs_state():
    families = load_families()
    grades = {fixture.id: grade(fixture, families[fixture.family]) for fixture in load_fixtures()}
    assert {id: grade for id, grade in grades.items() if grade != "strict"} == {"gemma4/vllm-text-before-call": "soft"}
    assert Counter(grades.values()) == {"strict": 468, "soft": 1}
