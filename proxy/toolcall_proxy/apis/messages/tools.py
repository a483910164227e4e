"""Converts the Messages API's client-side tools into the plain function definitions that the model is shown."""

from collections.abc import Iterator

from msgspec import Struct

from toolcall_proxy.apis.base import Toolbox, computer_use_error, encode, object_of, string
from toolcall_proxy.core.chat import Tool, ToolName
from toolcall_proxy.core.client_json import Json, Schema
from toolcall_proxy.core.errors import RequestError


class AnthropicTool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class MessagesToolbox(Toolbox):
    """The tools of a Messages request."""

    def __init__(self, tools: list[AnthropicTool]) -> None:
        super().__init__()
        self.offer(function for index, tool in enumerate(tools) for function in self.read(tool, f"tools[{index}]"))

    def read(self, tool: AnthropicTool, place: str) -> Iterator[Tool]:
        """Yield the tool as a function. A hosted tool yields nothing, and its type is recorded in `hosted`."""
        type = tool.type or "custom"
        if type.startswith(("computer", "browser")):
            raise computer_use_error(type, place)
        definition = (tool.description, tool.input_schema) if type == "custom" else _built_in(type)
        if not definition:
            self.hosted.append(type)
            return
        if not tool.name:
            raise RequestError(f"{place}: needs a name", param=place)
        description, parameters = definition
        examples = (f"Example input: {encode(example).decode()}" for example in tool.input_examples or ())
        description = "\n".join(filter(None, [description, *examples]))
        yield Tool.of(tool.name, description, parameters, tool.strict, tool.defer_loading)


def _built_in(type: str) -> tuple[str, Schema] | None:
    """Return the description and schema of one of Anthropic's built-in client tools, or None for any other type.

    Clients send only the type, because Anthropic's models are trained on these tools. It ends in the version's date.
    """
    family, _, version = type.rpartition("_")
    match family:
        case "bash":
            restart = {"type": "boolean", "description": "Start a new shell, in place of running a command."}
            parameters = object_of((), command=string("The command to run."), restart=restart)
            return "Run a command in a bash shell, which keeps its state between calls.", parameters
        case "text_editor":
            undo = ["undo_edit"] if version < "20250429" else []
            insert_key = "new_str" if version < "20250728" else "insert_text"
            return "View, create and edit text files.", object_of(
                ("command", "path"), **_editor_properties(undo, insert_key)
            )
        case "memory":
            paths = {"old_path": string("For rename."), "new_path": string("For rename.")}
            description = "Your memory: files under /memories that outlast this conversation. View it before you begin."
            return description, object_of(
                ["command"], **_editor_properties(["delete", "rename"], "insert_text"), **paths
            )
    return None


def _editor_properties(further_commands: list[str], insert_key: str) -> dict[str, Schema]:
    """Return the parameters of a file editing tool. `insert_key` names the one that holds the text to insert."""
    lines = "For view: the first and the last line, counted from 1; -1 is the end."
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *further_commands]},
        "path": string("The file or folder."),
        "view_range": {"type": "array", "items": {"type": "integer"}, "description": lines},
        "file_text": string("For create: the whole content."),
        "old_str": string("For str_replace: the exact text to replace, which must occur once."),
        "new_str": string("For str_replace: the text to put in its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line to insert after; 0 is the top."},
    }
    shared = properties[insert_key]["description"] if insert_key in properties else ""
    return properties | {insert_key: string(f"{shared} For insert: the text to insert.".lstrip())}
