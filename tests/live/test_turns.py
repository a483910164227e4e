"""What outlasts one generation or one request, with real servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import agents
import openai

from examples.local import downloads, processes
from tests.support.prompting import result, say
from tests.support.proxy import Clients, call, eventually

NOTE = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "body": {"type": "string"}},
    "required": ["title", "body"],
}
TOOLS = [{"type": "function", "function": {"name": "save_note", "description": "Saves a note.", "parameters": NOTE}}]
BODY = "Buy milk, eggs, bread, butter, cheese, apples, pears, rice and tea"
ASK = {
    "model": "any",
    "messages": [say("user", f"Save a note with the title Shopping and the body: {BODY}")],
    "tools": TOOLS,
    "temperature": 0,
}


def granite(port):
    command = [downloads.llama_server(), "--model", downloads.granite(), "--host", "127.0.0.1", "--port", port]
    return processes.running([*command, "--ctx-size", 1024, "--parallel", 1, "--threads", 1], port, "/health")


def test_an_engine_that_is_killed_in_a_call_and_restarted_gives_one_complete_call(tmp_path):
    port = processes.free_port()
    flags = "--backend-url", f"http://127.0.0.1:{port}", "--capture-dir", tmp_path
    with processes.proxy(*flags, wait_for="/health") as server, ThreadPoolExecutor(1) as pool:

        def ask():
            client = openai.OpenAI(base_url=f"{server.url}/agent/v1", api_key="unused", max_retries=0)
            with client.chat.completions.stream(**ASK) as stream:
                return stream.get_final_completion().choices[0]

        with granite(port) as engine:
            asked, slots = pool.submit(ask), Clients(engine.url).http
            eventually(lambda: slots.get("/slots").json()[0].get("next_token", [{}])[0].get("n_decoded", 0) > 24, 300)
            engine.process.kill()
        with granite(port):
            (complete,) = asked.result().message.tool_calls
        (capture,) = eventually(lambda: [json.loads(file.read_text()) for file in tmp_path.glob("*.json")])
    assert "save_note" in capture["raw"]
    assert "</tool_call>" not in capture["raw"]
    assert [later["cause"] for later in capture["rewinds"]] == ["resume"]
    assert json.loads(complete.function.arguments)["body"].rstrip(".") == BODY


def test_a_client_that_reorders_arguments_costs_no_cache_while_there_is_a_store():
    """Prints the figures, for `pytest -s`."""
    unread = {}
    with granite(processes.free_port()) as engine:
        for store in ("memory", "off"):
            with processes.proxy("--backend-url", engine.url, "--store", store) as server:
                client = Clients(server.url).openai.chat.completions
                first = client.create(**ASK)
                (made,) = first.choices[0].message.tool_calls
                made.function.arguments = json.dumps(dict(reversed(json.loads(made.function.arguments).items())))
                history = [*ASK["messages"], first.choices[0].message, result(made.id, "Saved.")]
                usage = client.create(**ASK | {"messages": history}, max_tokens=1).usage
            unread[store] = first.usage.total_tokens - usage.prompt_tokens_details.cached_tokens
            print(
                f"store {store}: {usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} cached, after a first turn of {first.usage.total_tokens}"
            )
    assert unread["memory"] <= 1 < unread["off"]


def test_the_agents_sdk_chains_its_turns(proxy, backend):
    @agents.function_tool
    def weather(city: str) -> str:
        return f"Cold in {city}"

    backend.say(call(), "It is cold.", "Yes.")
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="unused")
    agent = agents.Agent("helper", model=agents.OpenAIResponsesModel("any", client), tools=[weather])
    first = agents.Runner.run_sync(agent, "Weather?", auto_previous_response_id=True)
    second = agents.Runner.run_sync(agent, "Sure?", previous_response_id=first.last_response_id)
    assert second.final_output == "Yes."
    assert [backend.prompt.count(text) for text in ("Weather?", "Cold in Oslo", "It is cold.", "Sure?")] == [1] * 4
