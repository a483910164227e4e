"""A request's tools, as its history loads, adds and removes them."""

from collections.abc import Iterable

from msgspec.structs import replace

from proxy.core.chat import Tool, ToolChoice
from proxy.core.errors import RequestError
from proxy.core.schemas import Schema
from proxy.dialects.base import unsupported


class Toolbox:
    def __init__(self) -> None:
        self.hosted: list[str] = []
        self._known: dict[str, Tool] = {}
        self._available: dict[str, Tool] = {}

    def offer(self, tools: Iterable[Tool]) -> None:
        """Set the request's own tools. A hosted tool search never runs here, so beside one no tool is deferred."""
        self._known = {tool.name: tool for tool in tools}
        if any(name.startswith("tool_search") for name in self.hosted):
            self._known = {name: replace(tool, deferred=False) for name, tool in self._known.items()}
        self._available = {name: tool for name, tool in self._known.items() if not tool.deferred}

    def add(self, tool: Tool) -> Tool:
        """Add a tool that is defined in the history."""
        known = self._known.get(tool.name)
        tool = replace(tool, deferred=known.deferred if known else True)
        self._known[tool.name] = self._available[tool.name] = tool
        return tool

    def load(self, name: str) -> Tool | None:
        """Make a deferred tool available. An unknown one gives None and no error, since its MCP server may be gone."""
        if tool := self._known.get(name):
            self._available[name] = tool
        return tool

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._available.pop(name, None)

    def available(self, choice: ToolChoice) -> list[Tool]:
        """The tools after the whole history. A deferred tool that `choice` names is loaded too."""
        named = (self._known.get(name) for name in choice.names or () if name not in self._available)
        late = {tool.name: replace(tool, deferred=False) for tool in named if tool and tool.deferred}
        return [*self._available.values(), *late.values()]


def computer_use_error(type: str, place: str) -> RequestError:
    return unsupported(place, f"a tool of type {type!r} needs a model that its vendor trained for it; offer a function")


def object_of(required: Iterable[str], **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": [*required]}


def string(description: str) -> Schema:
    return {"type": "string", "description": description}
