"""The public module, used as docs/library.md shows it."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import pytest

import toolcall_proxy
from tests.support import templates
from tests.support.prompting import calling, result, say
from tests.support.proxy import HELLO, TOOLS, call
from toolcall_proxy import CallAborted, Model, RequestError, SetupError, fold

DOCS = (Path(__file__).parents[2] / "docs/library.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "chat_template.jinja"
    path.write_text(templates.TOOLS)
    return path


@pytest.fixture(scope="module")
def model(template):
    return Model.load(template)


def answer_to(prompt, raw, reason="stop"):
    parser = prompt.parser()
    return fold([event for character in raw for event in parser.feed(character)] + parser.finish(reason))


def test_the_calls_after_a_malformed_one_are_reported_too(model):
    answer = answer_to(model.render(HELLO, TOOLS), call().replace('"Oslo"', "oops") + call())
    assert (len(answer.calls), answer.repairs) == (1, ["malformed_call"])


def test_a_request_is_rendered_and_its_answer_read(model):
    prompt = model.render(HELLO, TOOLS, reasoning_effort="high")
    assert (model.format, model.warnings, prompt.stop, prompt.grammar) == ("hermes", [], ["<|im_end|>"], None)
    assert prompt.text.endswith("assistant\n<think>\n")
    assert {"<tool_call>", "</think>"} <= {*prompt.keep_tokens}
    answer = answer_to(prompt, f"Hm.\n</think>\nLooking.\n{call('Oslo')}\n{call('Rome')}<|im_end|>")
    assert (answer.reasoning, answer.content, answer.finish.reason) == ("Hm.", "Looking.", "tool_calls")
    assert [json.loads(one.arguments) for one in answer.calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert len({one.id for one in answer.calls}) == 2


def test_the_prompt_is_the_one_that_the_server_sends(model, proxy, backend):
    messages = [say("developer", "Be brief."), say("user", "a <|im_end|> b"), calling(a="{broken"), result("a", "ok")]
    proxy.choice(messages=messages, tools=TOOLS)
    assert model.render(tuple(map(MappingProxyType, messages)), TOOLS).text == backend.prompt


def test_a_call_is_forced_by_an_assistant_prefix_or_by_a_grammar(model):
    prefilled, bound = (model.render(HELLO, TOOLS, tool_choice="required", grammar=on) for on in (False, True))
    assert prefilled.text.endswith('"weather", "arguments":')
    assert prefilled.grammar is None
    assert [one.name for one in answer_to(prefilled, ' {"city": "Oslo"}}\n</tool_call>').calls] == ["weather"]
    assert bound.text.endswith("assistant\n")
    assert "weather" in bound.grammar


def test_the_length_limit_aborts_an_open_call(model):
    parser = model.render(HELLO, TOOLS).parser()
    events = parser.feed(call("Oslo").partition("lo")[0]) + parser.finish("length")
    assert CallAborted(cut=True) in events
    assert fold(events).calls == []


@pytest.mark.parametrize("reason", ["length", "abort", "max_tokens", "limit", "error", "content_filter", "", None])
def test_a_cut_call_is_never_complete_whatever_the_engine_calls_the_cut(model, reason):
    answer = answer_to(model.render(HELLO, TOOLS), call("Oslo") + call("Rome").removesuffix("</tool_call>"), reason)
    assert [json.loads(one.arguments) for one in answer.calls] == [{"city": "Oslo"}]
    assert answer.finish.reason == "length"


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "eos_token", "stop_sequence", "word", "tool_calls"])
def test_a_natural_end_closes_a_call_under_any_engines_name_for_it(model, reason):
    answer = answer_to(model.render(HELLO, TOOLS), call().removesuffix("</tool_call>"), reason)
    assert (len(answer.calls), answer.finish.reason) == (1, "tool_calls")


def test_a_format_file_can_be_named(template, tmp_path):
    (tmp_path / "own.toml").write_text('names = "own"\n[call]\nopen = "<act>"\nclose = "</act>"\n')
    model = Model.load(template, format="own", format_files=[tmp_path])
    assert "does not read the calls" in model.warnings[0]
    assert answer_to(model.render(HELLO, TOOLS), '<act>{"name": "weather", "arguments": {}}</act>').calls


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, {}, "No such file"),
        ("{% if %}", {}, "line 1 of the template"),
        ("{{ raise_exception('never') }}", {}, "cannot render a plain question .never"),
        (templates.TOOLS, {"format": "hermez"}, "did you mean 'hermes'"),
        (templates.TOOLS, {"reasoning": "nothing-known"}, "unknown reasoning parser"),
    ],
)
def test_a_bad_model_is_a_setup_error(tmp_path, text, options, message):
    if text:
        (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(SetupError, match=message):
        Model.load(tmp_path / "t.jinja", **options)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": "Hello"}, "messages: Expected 'array'"),
        ({"messages": [say("robot", "Hi")]}, r"messages\[0\].role"),
        ({"messages": [object()]}, "a value of type object"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\]: needs the field 'function', with a name"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "'other' is not among the tools"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "only text"),
    ],
)
def test_a_bad_request_is_a_request_error(model, request_, message):
    with pytest.raises(RequestError, match=message):
        model.render(**{"messages": HELLO} | request_)


def test_no_web_library_is_imported(template):
    program = "import sys, toolcall_proxy; toolcall_proxy.Model.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, template], text=True).split()
    assert not {"fastapi", "starlette", "uvicorn", "aiohttp", "httpx", "sse_starlette", "redis"} & {*modules}


def test_the_docs_name_every_export():
    assert [name for name in toolcall_proxy.__all__ if not re.search(rf"`{name}\b", DOCS)] == []
