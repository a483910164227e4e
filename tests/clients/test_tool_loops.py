"""Real client libraries run a streamed two-turn tool loop through the proxy, over a scripted backend."""

import asyncio
import contextlib
import json
import subprocess
from functools import partial
from pathlib import Path

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.backend import Script, tokens
from tests.support.proxy import TOOLS, WEATHER, call, serving

agents.set_tracing_disabled(True)
QUESTION = {"role": "user", "content": "Weather?"}


def openai_create(proxy, weather):
    messages = [QUESTION]
    while True:
        text, calls = "", {}
        for chunk in proxy.openai.chat.completions.create(model="any", messages=messages, tools=TOOLS, stream=True):
            text += chunk.choices[0].delta.content or ""
            for piece in chunk.choices[0].delta.tool_calls or ():
                whole = calls.setdefault(
                    piece.index, {"id": piece.id, "function": {"name": piece.function.name, "arguments": ""}}
                )
                whole["function"]["arguments"] += piece.function.arguments
        if not calls:
            return text
        messages.append({"role": "assistant", "tool_calls": [*calls.values()]})
        messages += (
            {"role": "tool", "tool_call_id": one["id"], "content": weather(**json.loads(one["function"]["arguments"]))}
            for one in calls.values()
        )


def openai_stream(proxy, weather):
    messages = [QUESTION]
    while True:
        with proxy.openai.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        messages += (
            {"role": "tool", "tool_call_id": one.id, "content": weather(**json.loads(one.function.arguments))}
            for one in message.tool_calls
        )


def openai_responses(proxy, weather):
    items, tools = [QUESTION], [{"type": "function", "strict": False, **TOOLS[0]["function"]}]
    while True:
        with proxy.openai.responses.stream(model="any", input=items, tools=tools) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        items += (
            {"type": "function_call_output", "call_id": one.call_id, "output": weather(**json.loads(one.arguments))}
            for one in calls
        )


def openai_agents(model_class, proxy, weather):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="unused", max_retries=0) as client:
            agent = agents.Agent("test", tools=[agents.function_tool(weather)], model=model_class("any", client))
            result = agents.Runner.run_streamed(agent, "Weather?")
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def langchain(proxy, weather):
    model = ChatOpenAI(model="any", base_url=f"{proxy.url}/v1", api_key="unused", max_retries=0).bind_tools(TOOLS)
    messages = [HumanMessage("Weather?")]
    while True:
        first, *rest = model.stream(messages)
        message = sum(rest, first)
        if not message.tool_calls:
            return message.content
        messages += (
            message,
            *(ToolMessage(weather(**one["args"]), tool_call_id=one["id"]) for one in message.tool_calls),
        )


def langchain_agent(api, proxy, weather):
    options = {"model": "any", "api_key": "unused", "max_retries": 0, "streaming": True}
    if api == "messages":
        model = ChatAnthropic(base_url=proxy.url, **options)
    else:
        model = ChatOpenAI(base_url=f"{proxy.url}/v1", use_responses_api=api == "responses", **options)
    *_, (_, state) = create_agent(model, [weather]).stream({"messages": [QUESTION]}, stream_mode=["messages", "values"])
    return state["messages"][-1].text


def pydantic(model_class, proxy, weather):
    async def run():
        model = model_class("any", provider=OpenAIProvider(base_url=f"{proxy.url}/v1", api_key="unused"))
        async with pydantic_ai.Agent(model, tools=[weather]).run_stream("Weather?") as result:
            return await result.get_output()

    return asyncio.run(run())


def anthropic_stream(proxy, weather):
    messages, tools = [QUESTION], [{"name": "weather", "input_schema": WEATHER}]
    while True:
        with proxy.anthropic.messages.stream(model="any", max_tokens=500, messages=messages, tools=tools) as stream:
            message = stream.get_final_message()
        results = [
            {"type": "tool_result", "tool_use_id": one.id, "content": weather(**one.input)}
            for one in message.content
            if one.type == "tool_use"
        ]
        if not results:
            return message.content[-1].text
        messages += {"role": "assistant", "content": message.content}, {"role": "user", "content": results}


def npm(client, proxy, weather):
    done = subprocess.run(
        ["node", Path(__file__).with_name("loops.mjs"), client, proxy.url], capture_output=True, text=True, timeout=60
    )
    lines = [*map(json.loads, done.stdout.splitlines())]
    for line in lines:
        if "ran" in line:
            weather(line["ran"])
    assert done.returncode == 0, done.stderr
    return lines[-1]["answer"]


LOOPS = {
    "openai create": openai_create,
    "openai stream": openai_stream,
    "openai responses": openai_responses,
    "openai-agents chat": partial(openai_agents, agents.OpenAIChatCompletionsModel),
    "openai-agents responses": partial(openai_agents, agents.OpenAIResponsesModel),
    "langchain-openai": langchain,
    **{f"langchain agent {api}": partial(langchain_agent, api) for api in ("chat", "responses", "messages")},
    "pydantic-ai chat": partial(pydantic, OpenAIChatModel),
    "pydantic-ai responses": partial(pydantic, OpenAIResponsesModel),
    "anthropic": anthropic_stream,
    "npm openai": partial(npm, "openai"),
    "npm ai": partial(npm, "ai"),
}
# The others drop past reasoning, or send it back only for certain models.
SEND_REASONING_BACK = LOOPS.keys() - {
    "openai create",
    "openai-agents chat",
    "langchain-openai",
    "langchain agent chat",
    "npm openai",
}


def tool(cities):
    def weather(city: str = "unknown") -> str:
        """The weather."""
        cities.append(city)
        return "Cold"

    return weather


@pytest.mark.parametrize("client", LOOPS)
def test_a_two_turn_loop_with_reasoning(proxy, backend, client):
    backend.say(f"<think>Look it up.</think>{call('Tromsø')}", "<think>Now I know.</think>It is cold.", pause=0.002)
    cities = []
    assert LOOPS[client](proxy, tool(cities)) == "It is cold."
    assert cities == ["Tromsø"]
    assert len(backend.requests) == 2
    assert f"{call('Tromsø')}<|im_end|>\n<|im_start|>tool\nCold" in backend.prompt
    assert "Look it up." in backend.prompt or client not in SEND_REASONING_BACK


@pytest.mark.parametrize("finish", ["length", "stop"], ids=["cut", "broken"])
@pytest.mark.parametrize("client", LOOPS)
def test_by_default_every_client_raises_our_error_and_runs_no_half_call(proxy, backend, client, finish):
    backend.say(call("Tromsø")[:-18], finish=finish, pause=0.01)  # the model repeats its slip
    cities = []
    with pytest.raises(Exception, match="and was not run"):
        LOOPS[client](proxy, tool(cities))
    assert cities == []
    requests = {headers["X-Request-Id"] for headers in backend.headers}
    assert len(requests) == 1 or client == "npm ai"  # that one reports the error, and takes its next step


@pytest.fixture(scope="module")
def atomic(_backend):
    with serving(_backend, tool_call_delivery="atomic") as proxy:
        yield proxy


@pytest.mark.parametrize("client", LOOPS)
def test_with_atomic_delivery_no_client_runs_a_cut_call(atomic, backend, client):
    backend.scripts = [Script(tokens(call("Tromsø")[:-18]), "length", 0.002), Script(["Never mind."])]
    cities = []
    with contextlib.suppress(Exception):  # each client has its own way to report the length limit
        LOOPS[client](atomic, tool(cities))
    assert backend.requests
    assert cities == []
