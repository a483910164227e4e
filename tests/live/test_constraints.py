"""This model cannot call a tool unaided, so every valid answer here is the grammar's work."""

import json
import re
from collections import Counter
from typing import Literal

import jsonschema
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from examples.local import processes
from tests.support.proxy import Clients
from tests.support.schemas import record


def text(longest=12):
    return {"type": "string", "maxLength": longest}


def integer(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def array(items, low=0, high=3):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


BOOLEAN, NULL, COLOUR = {"type": "boolean"}, {"type": "null"}, {"enum": ["red", "green", "blue"]}
NODE = record(colour=COLOUR, next={"anyOf": [NULL, {"$ref": "#/$defs/node"}]})
SCHEMAS = [
    record(),
    record(city=text()),
    record(colour=COLOUR, lit=BOOLEAN),
    record(age=integer(0, 120), debt=integer(-50, -1)),
    record(price={"type": "number"}),
    record(größe={"enum": ["groß", "klein"]}, 颜色={"enum": ["红", "绿"]}),
    record(quote={"enum": ['say "hi"', "back\\slash", "a<b>&c"]}),
    record(version={"const": 2}, kind={"const": "plain"}),
    record(note={"type": ["string", "null"], "maxLength": 10}),
    record(size={"anyOf": [integer(1, 9), {"enum": ["small", "large"]}]}),
    record(tags=array(COLOUR, 1)),
    record(grid=array(array(integer(0, 9), 2, 2), 2, 2)),
    record(owner=record(name=text(), address=record(city=text(), floor=integer(0, 30)))),
    record(lines=array(record(item=text(8), count=integer(1, 5)), 1, 2)),
    record(["b"], a=BOOLEAN, b=COLOUR, c=integer(0, 3)),
    record([], a=BOOLEAN, b=text(5)),
    record(shape={"anyOf": [record(radius=integer(1, 9)), record(width=integer(1, 9), height=integer(1, 9))]}),
    record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=integer(0, 9), y=integer(0, 9))}},
    record(list={"$ref": "#/$defs/node"}) | {"$defs": {"node": NODE}},
    record(**{"site.id": {"type": "string", "minLength": 3, "maxLength": 6}, "dry run": BOOLEAN}),
]
ASK = {"messages": [{"role": "user", "content": "Give me an example."}], "max_tokens": 250, "seed": 1}


@pytest.mark.parametrize("way", ["hermes", "qwen3_xml", "deepseek_v32", "ernie_x1", "json_schema"])
def test_every_answer_that_was_not_cut_validates(llama, way, capsys):
    outcomes = Counter()
    with processes.proxy(
        "--backend-url", llama.url, "--tool-call-parser", "hermes" if way == "json_schema" else way
    ) as server:
        for schema in SCHEMAS:
            if way == "json_schema":
                demand = {
                    "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
                }
            else:
                tool = {"type": "function", "function": {"name": "example", "parameters": schema, "strict": True}}
                demand = {"tools": [tool], "tool_choice": tool}
            response = Clients(server.url).post(**ASK, **demand)
            # The grammar cannot fully hold an unescaped string to its length, so validation refuses such an answer.
            if way in ("qwen3_xml", "deepseek_v32") and re.search("is (longer|shorter) than", response.text):
                assert response.json()["error"]["code"] == "invalid_tool_arguments"
                outcomes["refused"] += 1
                continue
            assert response.status_code == 200, response.text
            choice = response.json()["choices"][0]
            outcomes["cut" if choice["finish_reason"] == "length" else "valid"] += 1
            if choice["finish_reason"] != "length":
                message = choice["message"]
                jsonschema.validate(
                    json.loads(message["content"] or message["tool_calls"][0]["function"]["arguments"]), schema
                )
    with capsys.disabled():
        print(f"\n{way}: {outcomes['valid']} valid, {outcomes['cut']} cut, {outcomes['refused']} refused")
    assert outcomes["cut"] + outcomes["refused"] <= len(SCHEMAS) / 10


class Forecast(BaseModel):
    sky: Literal["clear", "cloudy"]
    degrees: int = Field(ge=-20, le=40)


def test_the_sdks_parse(live):
    completion = live.openai.chat.completions.parse(model="any", messages=ASK["messages"], response_format=Forecast)
    assert isinstance(completion.choices[0].message.parsed, Forecast)


def test_pydantic_ais_output_type(live):
    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=f"{live.url}/v1", api_key="unused"))
    assert isinstance(
        Agent(model, output_type=Forecast, retries=0)
        .run_sync("The weather?", model_settings={"seed": 1, "max_tokens": 400})
        .output,
        Forecast,
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output(live, method):
    model = ChatOpenAI(model="any", base_url=f"{live.url}/v1", api_key="unused", max_retries=0)
    assert isinstance(model.with_structured_output(Forecast, method=method).invoke("The weather?"), Forecast)
