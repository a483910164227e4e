"""Run by `make test-vision`: SmolVLM-256M on real engines. With VISION_BACKEND_URL, on a server of your own instead."""

import json
import os
from contextlib import ExitStack

import pytest

from examples.local import downloads, processes
from tests.live.servers import THRIFTY, ollama
from tests.support.pictures import BLUE, RED, image, text
from tests.support.prompting import calling, result, say
from tests.support.proxy import Clients

OWN = os.environ.get("VISION_BACKEND_URL")
QUESTION = "What color is this image? Answer with one word."
# Free text, since this small model, shown a list of colors, picks red whatever the image shows.
FIELDS = {"properties": {"description": {"type": "string", "maxLength": 30}}, "required": ["description"]}
SHORT = {"temperature": 0, "max_tokens": 8}
both_squares = pytest.mark.parametrize(("color", "data"), [("red", RED), ("blue", BLUE)], ids=["red", "blue"])


@pytest.fixture(scope="module", params=["own"] if OWN else ["llamacpp", "ollama"])
def live(request, tmp_path_factory):
    with ExitStack() as stack:
        url, flags = OWN, []
        if request.param == "llamacpp":
            model, projector = downloads.smolvlm()
            url = stack.enter_context(
                processes.llama_cpp(downloads.llama_server(), model, "--mmproj", projector, *THRIFTY)
            ).url
        elif request.param == "ollama":
            modelfile = "FROM {}\nFROM {}\nPARAMETER num_ctx 2048".format(*downloads.smolvlm())
            url = stack.enter_context(ollama(tmp_path_factory.mktemp("ollama"), smolvlm=modelfile)).url
            flags = ["--chat-template", downloads.SMOLVLM]
        server = stack.enter_context(processes.proxy("--backend-url", url, *flags))
        assert "supports images" in server.log
        yield Clients(server.url)


def showing(data, api="chat"):
    return [say("user", [image(data, api), text(QUESTION, api)])]


def named(answer):
    return {color for color in ("red", "blue") if color in answer.lower()}


@both_squares
def test_the_model_names_the_color_through_each_api(live, color, data):
    chat = live.choice(messages=showing(data), **SHORT)["message"]["content"]
    response = live.openai.responses.create(
        model="any", input=showing(data, "responses"), temperature=0, max_output_tokens=16
    )
    message = live.anthropic.messages.create(
        model="any", messages=showing(data, "messages"), max_tokens=8, extra_body={"temperature": 0}
    )
    assert [*map(named, (chat, response.output_text, message.content[0].text))] == [{color}] * 3


@both_squares
def test_a_forced_call_names_the_color(live, color, data):
    tools = [{"type": "function", "function": {"name": "describe", "parameters": {"type": "object", **FIELDS}}}]
    forced = {"type": "function", "function": {"name": "describe"}}
    choice = live.choice(messages=showing(data), tools=tools, tool_choice=forced, temperature=0, max_tokens=60)
    assert named(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["description"]) == {color}


def test_an_image_in_a_tool_result_is_seen(live):
    history = [say("user", "Take a picture."), calling(c1="{}"), result("c1", [image(BLUE)]), say("user", QUESTION)]
    assert named(live.choice(messages=history, **SHORT)["message"]["content"]) == {"blue"}


def test_the_image_is_counted_and_stays_in_the_cache(live):
    def count(messages):
        return live.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    first = live.post(messages=showing(RED), **SHORT).json()["usage"]["prompt_tokens"]
    assert first == count(showing(RED, "messages")) >= count([say("user", QUESTION)]) + 16
    later = live.post(messages=[*showing(RED), say("assistant", "Red."), say("user", "Sure?")], **SHORT).json()["usage"]
    if details := later.get("prompt_tokens_details"):  # Ollama reports none, and vLLM counts full blocks.
        assert details["cached_tokens"] > first // 2


def test_a_typed_placeholder_or_marker_is_no_second_image(live):
    typed = text("<image> <__media__> [img-0] [img-7]\n")
    answer = live.choice(messages=[say("user", [typed, image(RED), text(QUESTION)])], logprobs=True, **SHORT)
    assert named(answer["message"]["content"]) == {"red"}
    assert answer["logprobs"]["content"]
