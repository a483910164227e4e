"""The three APIs as a client sees them: a streaming request, and what its events add up to."""

from collections.abc import Callable
from dataclasses import dataclass

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "weather", "parameters": _SCHEMA}


@dataclass
class Answer:
    text: str = ""
    name: str = ""
    arguments: str = ""
    finished: bool = False  # the stream said that it ended in a call
    error: str = ""


def error_name(error: dict) -> str:
    if not (error["message"] and error["code"]):
        raise ValueError(f"an error that does not say what went wrong: {error}")
    return error["code"]


def _read_chat(event: dict, answer: Answer) -> None:
    if "error" in event:
        answer.error = error_name(event["error"])
    for choice in event.get("choices", ()):
        answer.text += choice["delta"].get("content", "")
        for call in choice["delta"].get("tool_calls", ()):
            answer.name += call["function"].get("name", "")
            answer.arguments += call["function"]["arguments"]
        answer.finished |= choice["finish_reason"] == "tool_calls"


def _read_responses(event: dict, answer: Answer) -> None:
    match event["type"]:
        case "response.output_text.delta":
            answer.text += event["delta"]
        case "response.output_item.added":
            answer.name += event["item"].get("name", "")
        case "response.function_call_arguments.delta":
            answer.arguments += event["delta"]
        case "response.completed":
            answer.finished = True
        case "error":
            answer.error = error_name(event.get("error", event))
        case "response.failed":
            answer.error = answer.error or error_name(event["error"])


def _read_messages(event: dict, answer: Answer) -> None:
    match event["type"]:
        case "content_block_start":
            answer.name += event["content_block"].get("name", "")
        case "content_block_delta":
            answer.text += event["delta"].get("text", "")
            answer.arguments += event["delta"].get("partial_json", "")
        case "message_delta":
            answer.finished = event["delta"]["stop_reason"] == "tool_use"
        case "error":
            answer.error = error_name(event["error"])


@dataclass(frozen=True)
class Api:
    path: str
    history_field: str
    tool: dict
    read: Callable[[dict, Answer], None]

    def body(self, prompt: str) -> dict:
        return {self.history_field: [{"role": "user", "content": prompt}], "tools": [self.tool], "stream": True}


APIS = (
    Api("/v1/chat/completions", "messages", {"type": "function", "function": _FUNCTION}, _read_chat),
    Api("/v1/responses", "input", {"type": "function", **_FUNCTION}, _read_responses),
    Api("/v1/messages", "messages", {"name": "weather", "input_schema": _SCHEMA}, _read_messages),
)
