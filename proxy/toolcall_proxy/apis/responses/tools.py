"""Converts each kind of Responses tool that the client runs into a plain function, which the model is shown."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from toolcall_proxy.apis.base import InputFormat, Toolbox, computer_use_error, custom_function, object_of, string
from toolcall_proxy.core.chat import Tool, ToolName
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.errors import RequestError

MAX_FLAT_NAME = 1024
# The limit on definitions of tools and references to them. It is higher than the limit on tools that the model is
# shown, since deferred tools take no room in the prompt.
MAX_MENTIONS = 16384
_STRINGS = {"type": "array", "items": {"type": "string"}}


class Environment(Struct):
    type: str = "local"
    skills: list[Json] = []


class ResponsesTool(Struct):
    type: str = "function"
    name: ToolName | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: InputFormat | None = None
    execution: str | None = None
    environment: str | Environment | None = None
    tools: list["ResponsesTool"] = []
    reference: "ResponsesTool | None" = None  # In a ToolUpdate, this names a tool that was defined earlier.
    definition: "ResponsesTool | None" = None  # In a ToolUpdate, this wraps a new tool.


class ToolUpdate(Struct):
    add: list[ResponsesTool] = []
    remove: list[ResponsesTool] = []
    replace: list[ResponsesTool] | None = None


class Origin(NamedTuple):
    """A tool's name, namespace and type as the client gave them, before it was converted into a function."""

    name: str
    namespace: str | None = None
    type: str = "function"


class BuiltIn(Struct, frozen=True):
    """A tool that OpenAI's models know by its type alone. Its call is an item of the type `{type}_call`."""

    description: str
    parameters: Schema
    id_prefix: str
    field: str  # the item's field that holds the arguments
    implied: Json = {}  # values that this field must hold beside the arguments
    item: Json = {}  # further fields of the item

    def fields(self, arguments: str) -> Json:
        """Return the fields of the output item for a call with these arguments."""
        return self.item | {self.field: self.implied | msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])}

    def arguments(self, field: Any) -> Any:
        """Drop the values that we or the client's library filled in, so that the call reads as the model wrote it."""
        if not isinstance(field, dict):
            return field
        return {key: value for key, value in field.items() if value is not None and value != self.implied.get(key)}


BUILT_IN = {
    "apply_patch": BuiltIn(
        "Create, update or delete one file.",
        object_of(
            ("type", "path"),
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=string("The file's path."),
            diff=string(
                "Needed except to delete. To create: every line of the file, each after a +. To update: hunks, each of "
                "which begins with a line @@, and has lines that begin with a space (kept), - (removed) or + (added)."
            ),
        ),
        "apc_",
        "operation",
    ),
    "shell": BuiltIn(
        "Run shell commands, one after another, and get the output of each.",
        object_of(
            ["commands"], commands=_STRINGS, timeout_ms={"type": "integer"}, max_output_length={"type": "integer"}
        ),
        "sh_",
        "action",
    ),
    "local_shell": BuiltIn(
        'Run a program and get its output. For a shell command, use ["bash", "-lc", "the command"].',
        object_of(
            ["command"],
            command=_STRINGS,
            working_directory={"type": "string"},
            timeout_ms={"type": "integer"},
            env={"type": "object", "additionalProperties": {"type": "string"}},
        ),
        "lsh_",
        "action",
        implied={"type": "exec", "env": {}},
    ),
    "tool_search": BuiltIn(
        "Find further tools. Those that are found can then be called.",
        object_of(["query"], query=string("What the tool should do.")),
        "tsc_",
        "arguments",
        item={"execution": "client"},
    ),
}


class ResponsesToolbox(Toolbox):
    """A request's tools, with namespaces flattened. `origins` maps each flat name back to the client's tool."""

    def __init__(self, tools: list[ResponsesTool]) -> None:
        super().__init__()
        self.origins: dict[str, Origin] = {}
        self._members: dict[str, dict[str, None]] = {}  # each namespace's tools, in order
        self._mentions = 0
        self.offer(self._read(tools, None, "tools"))

    def change(self, tools: list[ResponsesTool] | ToolUpdate | None, place: str) -> tuple[Tool, ...]:
        """Apply an item's `tools`, and return the tools that it loads."""
        if not isinstance(tools, ToolUpdate):
            return tuple(map(self.add, self._read(tools or [], None, place)))
        if tools.replace is not None:
            self._available.clear()
        self.remove(self.names(tools.remove))
        entries = tools.replace or tools.add
        loaded = map(self.load, self.names(entry.reference for entry in entries if entry.reference))
        defined = [entry.definition or entry for entry in entries if not entry.reference]
        return *filter(None, loaded), *self.change(defined, place)

    def names(self, references: Iterable[ResponsesTool]) -> tuple[str, ...]:
        """Return the flat names of the tools referred to. A reference to a namespace means all of its tools."""
        names: dict[str, None] = {}
        for type, name in dict.fromkeys((tool.type, self.flat_name(tool.namespace, tool.name)) for tool in references):
            if type == "namespace":
                names |= self._members.get(name, {})
            elif type in ("function", "custom"):
                names[name] = None
            elif type in self.origins:
                names[type] = None
        self._count(len(names))
        return tuple(names)

    @staticmethod
    def flat_name(namespace: str | None, name: str | None) -> str:
        flat = f"{namespace.rstrip('_')}__{name}" if namespace else name or ""
        if namespace and len(flat) > MAX_FLAT_NAME:
            raise RequestError(f"tools: a name with its namespaces is over {MAX_FLAT_NAME} characters", param="tools")
        return flat

    def _count(self, tools: int = 1) -> None:
        """Enforce MAX_MENTIONS before tools are built, since a short reference to a namespace can mean many tools."""
        self._mentions += tools
        if self._mentions > MAX_MENTIONS:
            raise RequestError(f"tools: at most {MAX_MENTIONS} definitions and references in all", param="tools")

    def _read(self, tools: list[ResponsesTool], namespace: str | None, place: str) -> Iterator[Tool]:
        for index, tool in enumerate(tools):
            self._count()
            if tool.type.startswith("computer"):
                raise computer_use_error(tool.type, f"{place}[{index}]")
            if _is_hosted(tool):
                self.hosted.append(tool.type)
                continue
            own_name = tool.type if tool.type in BUILT_IN else tool.name
            if not own_name:
                raise RequestError(f"tools: a tool of type {tool.type!r} needs a name", param="tools")
            name = self.flat_name(namespace, own_name)
            if tool.type == "namespace":
                yield from self._namespace(tool, name, f"{place}[{index}].tools")
            else:
                self.origins[name] = Origin(own_name, namespace, tool.type)
                yield _function(tool, name)

    def _namespace(self, space: ResponsesTool, name: str, place: str) -> Iterator[Tool]:
        """Chat templates have no namespaces, so a namespace's description is appended to that of its first tool."""
        members = self._members.setdefault(name, {})
        for tool in self._read(space.tools, name, place):
            if space.description and next(iter(members), tool.name) == tool.name:
                tool.description = f"{tool.description}\n\nAbout all {name} tools: {space.description}".lstrip()
            members[tool.name] = None
            yield tool


def _is_hosted(tool: ResponsesTool) -> bool:
    """Whether the tool would run on OpenAI's servers, and not in the client."""
    if tool.type == "tool_search":
        return tool.execution != "client"
    if isinstance(tool.environment, Environment):
        return tool.environment.type != "local"
    return tool.type not in ("function", "custom", "namespace", *BUILT_IN)


def _function(tool: ResponsesTool, name: str) -> Tool:
    texts, parameters = [tool.description], tool.parameters
    if tool.type == "custom":
        texts[0], parameters = custom_function(tool.description, tool.format)
    elif built_in := BUILT_IN.get(tool.type):
        texts, parameters = [tool.description or built_in.description], parameters or built_in.parameters
        if isinstance(tool.environment, Environment) and (skills := tool.environment.skills):
            texts.append(f"To use a skill, read SKILL.md under its path: {msgspec.json.encode(skills).decode()}")
    return Tool.of(name, "\n\n".join(filter(None, texts)), parameters, tool.strict, tool.defer_loading)
