"""`compare` against a scripted engine, whose own chat route can be given one fault at a time."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.prefix_cache import PrefixCache
from tests.support.proxy import eventually
from toolcall_proxy.cli.main import main
from toolcall_proxy.comparison import conversations, routes
from toolcall_proxy.comparison.conversations import LOOP_FILES, QUESTIONS, SECOND_QUESTION
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import JinjaTemplate

SECONDS_PER_TOKEN = 0.001


def model(prompt):
    """The reasoning, text and calls of a model that is always right."""
    for question in QUESTIONS:
        if question.text in prompt:
            return "Easy.", "", question.wanted
    if unread := [path for path, text in LOOP_FILES.items() if text not in prompt]:
        return "I must read on.", "", [("read_file", {"path": unread[0]})]
    return "Now I know.", "The night crew." if SECOND_QUESTION in prompt else "The east pump.", []


def markup(calls):
    return "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)


class Engine(FakeBackend):
    """Both routes share one model and one prefix cache. Reading a prompt advances `clock`, and takes no real time.

    `parse` may spoil the text and the calls that the chat route returns, and `spoil_raw` the raw route's text.
    """

    def __init__(self, parse=lambda text, calls, stream: (text, calls), spoil_raw=str, refusal="", **options):
        super().__init__(**options)
        self.parse, self.spoil_raw, self.refusal = parse, spoil_raw, refusal
        self.cache, self.clock, self.cached, self.reports_cache = PrefixCache(), 0, 0, True
        self.chats, self.first_reads, self.pauses = [], [], []

    def read(self, prompt):
        unread = self.cache.read(prompt)
        self.clock, self.cached = self.clock + unread * SECONDS_PER_TOKEN, len(prompt) - unread
        if "monday.log" in prompt and "<tool_call>" not in prompt:
            self.first_reads.append(self.cached)
        return model(prompt)

    def usage(self, prompt):
        details = {"prompt_tokens_details": {"cached_tokens": self.cached}} if self.reports_cache else {}
        return {"prompt_tokens": prompt, "completion_tokens": 1, **details}

    async def _generate(self, request, body):
        reasoning, text, calls = self.read(body["prompt"])
        self.say([self.spoil_raw(f"<think>\n{reasoning}\n</think>\n{text}{markup(calls)}")])
        return await super()._generate(request, body)

    def _ending(self, reason, prompt, completion):
        return [{"choices": [{"text": "", "finish_reason": reason}], "usage": self.usage(prompt)}, "[DONE]"]

    async def _handle(self, request):
        if request.path != "/v1/chat/completions":
            return await super()._handle(request)
        self.chats.append(body := await request.json())
        if self.refusal:
            return web.json_response({"error": {"message": self.refusal}}, status=400)
        template = JinjaTemplate(TemplateSource("test", self.template))
        messages = [message | {"reasoning_content": message.get("reasoning")} for message in body["messages"]]
        prompt = template.render(messages, body["tools"], {"add_generation_prompt": True})
        reasoning, text, calls = self.read(prompt)
        text, calls = self.parse(text, calls, stream := body.get("stream", False))
        calls = [
            {"id": f"c{at}", "function": {"name": n, "arguments": json.dumps(a)}} for at, (n, a) in enumerate(calls)
        ]
        message, usage = {"reasoning": reasoning, "content": text}, self.usage(len(prompt))
        if not stream:
            choice = {"message": message | {"tool_calls": calls}, "finish_reason": "stop"}
            return web.json_response({"choices": [choice], "usage": usage})
        deltas = [message]
        for index, call in enumerate(calls):
            deltas.append({"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]})
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": c}}]} for c in call["function"]["arguments"]
            ]
        events = [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [{"finish_reason": "stop"}]}]
        return web.Response(body=b"".join(map(self._frame, [*events, {"usage": usage}, "[DONE]"])))


@pytest.fixture
def compare(capsys, monkeypatch):
    def run(engine, *flags, warms=False):
        async def pause(seconds):
            engine.pauses.append(seconds)
            if warms and len(engine.pauses) == 2:
                await asyncio.to_thread(eventually, lambda: warmings)

        warmings, warmer = [], routes.CacheWarmer
        monkeypatch.setattr(routes, "CacheWarmer", lambda report: warmer(lambda *a: (report(*a), warmings.append(a))))
        monkeypatch.setattr(routes, "monotonic", lambda: engine.clock)
        monkeypatch.setattr(conversations, "sleep", pause)
        with engine:
            status = main(["compare", "--backend-url", engine.url, *flags])
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else (status, printed)

    return run


def differences(result):
    return {
        row["name"]: (row["engine"], row["proxy"], row["better"]) for row in result["rows"] if row["better"] != "same"
    }


def editing(old, new, only_streams=False):
    """A parser that changes the calls' JSON."""

    def parse(text, calls, stream):
        return text, calls if only_streams and not stream else json.loads(json.dumps(calls).replace(old, new))

    return parse


def test_a_faultless_engine_ties_and_both_sides_are_treated_alike(compare):
    flags = ["--pause", "7", "--sampling", '{"max_tokens": 99}', "--chat-template-kwargs", '{"a": 1}']
    status, printed = compare(engine := Engine(), *flags)
    assert status == 0
    assert "The engine did as well as the proxy in every row" in printed.out
    assert len(re.findall(r"Right calls: .* 2 of 2 +2 of 2\n", printed.out)) == 4
    assert "20/20 proxy: parallel calls, not streamed" in printed.err
    assert engine.pauses == [7, 7]
    sampling = [
        [(body.get("temperature"), body["max_tokens"]) for body in side] for side in (engine.chats, engine.requests)
    ]
    assert sampling[0] == sampling[1] == [(0, 99)] * 4 + [(None, 1), (0, 99), (0, 99)] * 3
    assert all(body["chat_template_kwargs"] == {"a": 1} for body in engine.chats)
    # The second loop found only the few words before its own mark in the cache.
    assert engine.first_reads[0] == 0
    assert engine.first_reads[1] < engine.requests[0]["prompt"].index("Version") + len("Version 123456")


@pytest.mark.parametrize(
    ("parse", "expected"),
    [
        (editing("tuesday.log", "tuesday"), {"Right calls: tool loop": (1, 2, "proxy")}),
        (editing("\\\\dir", "dir"), {"Right calls: awkward strings": (0, 2, "proxy")}),
        (editing('"10115"', "10115"), {"Right calls: types": (0, 2, "proxy")}),
        (editing("false", "0"), {"Right calls: types": (0, 2, "proxy")}),
        (lambda text, calls, _: (text, calls[:1]), {"Right calls: parallel calls": (0, 2, "proxy")}),
        (lambda text, calls, _: (text, calls[::-1]), {}),
        (
            editing("Lima", "Lim", only_streams=True),
            {"Right calls: parallel calls": (1, 2, "proxy"), "Same calls streamed and not": (2, 3, "proxy")},
        ),
        (lambda text, calls, _: (text or "</tool_call>", calls), {"Markup leaked as text": (8, 0, "proxy")}),
    ],
)
@pytest.mark.slow
def test_each_fault_of_the_engines_parser_shows_in_its_own_row(compare, parse, expected):
    assert differences(compare(Engine(parse), "--json")) == expected


def test_a_template_that_drops_reasoning_costs_the_engine_tokens_and_time(compare):
    result = compare(Engine(template=templates.DROPS_REASONING), "--json", warms=True)
    found, loop = differences(result), sum(map(len, LOOP_FILES.values()))
    tokens, wait = found.pop("Prompt tokens read again"), found.pop("First token of the second question")
    assert not found
    assert tokens[0] > loop > 100 > tokens[1]
    assert wait[0] > loop * SECONDS_PER_TOKEN > 100 * SECONDS_PER_TOKEN > wait[1]
    assert tokens[2] == wait[2] == "proxy"
    assert "tokens ahead" in result["notes"][0]


@pytest.mark.slow
def test_it_says_so_when_the_engine_does_better(compare):
    result = compare(Engine(spoil_raw=lambda raw: raw.replace("Oslo", "Bergen")), "--json")
    assert differences(result) == {"Right calls: parallel calls": (2, 0, "engine")}
    assert result["verdict"] == "The engine did better in 1 of 9 rows, and the proxy in none."
    assert {(fault["side"], "Bergen" in fault["got"]) for fault in result["faults"]} == {("proxy", True)}


@pytest.mark.slow
def test_it_says_so_when_the_engine_returns_calls_as_text(compare):
    result = compare(Engine(lambda text, calls, _: (text + markup(calls), [])), "--json")
    assert differences(result)["Markup leaked as text"] == (8, 0, "proxy")
    assert "no tool parser" in result["notes"][0]


@pytest.mark.slow
def test_it_says_so_when_the_engine_refuses_tools(compare):
    _, printed = compare(Engine(refusal='"auto" tool choice requires a parser\x1b'))
    assert re.search(r"Failed requests +10 of 10 +0 of 10 +proxy\n", printed.out)
    assert re.search(r"Prompt tokens read again +unknown +0\n", printed.out)
    assert "--enable-auto-tool-choice" in printed.out
    assert printed.out.endswith('call 1, and 9 more: error: "auto" tool choice requires a parser\\x1b\n')


@pytest.mark.slow
def test_a_cache_that_is_not_reported_is_unknown_and_not_zero(compare):
    (engine := Engine()).reports_cache = False
    result = compare(engine, "--json")
    assert differences(result) == {"Prompt tokens read again": (None, None, None)}
    assert "reports no cached tokens" in result["notes"][0]


@pytest.mark.slow
def test_one_of_several_models_must_be_chosen(compare):
    status, printed = compare(Engine(models=("a", "b")))
    assert (status, "--backend-model a" in printed.err) == (2, True)
    compare(engine := Engine(models=("a", "b")), "--backend-model", "b")
    assert {body["model"] for body in engine.chats + engine.requests} == {"b"}
