"""Every kind of Messages tool that the client runs, as the plain function that the model is shown."""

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
    def __init__(self, tools: list[AnthropicTool]) -> None:
        super().__init__()
        self.offer(one for index, tool in enumerate(tools) for one in self.read(tool, f"tools[{index}]"))

    def read(self, tool: AnthropicTool, place: str) -> Iterator[Tool]:
        """Yield the tool as a function. A hosted tool is only noted in `hosted`."""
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
    """Anthropic's models know these tools by their type alone, which ends in the date of its version."""
    family, _, version = type.rpartition("_")
    match family:
        case "bash":
            restart = {"type": "boolean", "description": "Start a new shell, in place of running a command."}
            parameters = object_of((), command=string("The command to run."), restart=restart)
            return "Run a command in a bash shell, which keeps its state between calls.", parameters
        case "text_editor":
            undo = ["undo_edit"] if version < "20250429" else []
            inserted = "new_str" if version < "20250728" else "insert_text"
            return "View, create and edit text files.", object_of(("command", "path"), **_editing(undo, inserted))
        case "memory":
            paths = {"old_path": string("For rename."), "new_path": string("For rename.")}
            description = "Your memory: files under /memories that outlast this conversation. View it before you begin."
            return description, object_of(["command"], **_editing(["delete", "rename"], "insert_text"), **paths)
    return None


def _editing(further_commands: list[str], inserted: str) -> dict[str, Schema]:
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
    shared = properties[inserted]["description"] if inserted in properties else ""
    return properties | {inserted: string(f"{shared} For insert: the text to insert.".lstrip())}
