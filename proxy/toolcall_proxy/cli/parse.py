"""`toolcall-proxy parse`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import Capture, Later
from toolcall_proxy.cli import config
from toolcall_proxy.cli.terminal import print_json, print_row
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.client_json import Json, Schema, decode_json
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import convert, read_text
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.models.loading import Loader
from toolcall_proxy.parsing.parser import FormatParser
from toolcall_proxy.settings import Settings


class _AnyTool(dict[str, Schema]):
    """Stands for the offered tools when none are given: every name is one, with no schema."""

    def __contains__(self, name: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return True


def run(flags: Namespace) -> int:
    settings = config.load(vars(flags), needs_backend=False)
    catalogue, text = Catalogue(settings.format_file), read_text(Path(flags.file), newline="")
    if not flags.keep_crlf and text.count("\n") == text.count("\r\n"):  # saved on Windows; a stray CR is the model's
        text = text.replace("\r\n", "\n")
    capture = capture_file.read(text, flags.file) or _described(text, flags, settings, catalogue)
    named = None if flags.tool_call_parser == "auto" else flags.tool_call_parser
    if capture.definition and not (named or settings.format_file):
        format = catalogue.with_reasoning(
            convert(capture.definition, Format, flags.file), flags.reasoning_parser or "auto"
        )
    else:
        format = catalogue.find(named or capture.format)
        format = catalogue.with_reasoning(format, flags.reasoning_parser or capture.reasoning_parser)
    tools = _read_tools(flags.tools) if flags.tools else capture.tools
    format = replace(format, end=capture.end_tokens or format.end)
    respelled = any(slip.kind == "respelled_name" for slip in capture.slips)
    first, *later = (_shown(format, tools, one, flags, respell_names=respelled) for one in capture.tries())
    if flags.json:
        earlier = {"tries": later, "rewinds": to_builtins(capture.rewinds)}
        print_json({"format": format.name} | first | {key: value for key, value in earlier.items() if value})
        return 0
    print_row("format", format.name)
    for rewind in capture.rewinds:
        print_row("rewind", f"{rewind.cause} at {rewind.keep}, {rewind.outcome}: {rewind.written!r}")
    for shown in (first, *later):
        rows = [("again", shown.get("cause")), ("reasoning", shown["reasoning"]), ("content", shown["content"])]
        rows += [("call", f"{call['name']} {call['arguments']}") for call in shown["tool_calls"]]
        rows += [*(("repair", kind) for kind in shown["repairs"]), ("finish", shown["finish_reason"])]
        for label, value in rows:
            if value:
                print_row(label, value)
    return 0


def _shown(format: Format, tools: dict[str, Schema], one: Later, flags: Namespace, *, respell_names: bool) -> Json:
    start = Start.REASONING if flags.in_reasoning else one.start or Start.TURN
    parser = FormatParser(format, tools, start, respell_names=respell_names)
    answer = fold(parser.feed(one.raw) + parser.finish(flags.finish or one.finish or "length"))
    return ({"cause": one.cause} if one.cause else {}) | {
        "reasoning": answer.reasoning,
        "content": answer.content,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in answer.calls],
        "repairs": answer.repairs,
        "finish_reason": answer.finish.reason,
    }


def _described(text: str, flags: Namespace, settings: Settings, catalogue: Catalogue) -> Capture:
    """A capture made of raw text and the flags that describe it."""
    model = settings.models[0]
    name, reasoning = model.tool_call_parser, model.reasoning_parser
    if name == "auto":
        own = Loader(model, catalogue).own_model
        if not own:
            raise SetupError("the text's format is unknown; give --tool-call-parser or --chat-template")
        name, reasoning = own.capabilities.format.name, own.capabilities.reasoning_parser
    return Capture(format=name, reasoning_parser=reasoning, tools=_AnyTool(), raw=text, finish="stop")


def _read_tools(file: str) -> dict[str, Schema]:
    """Read a list of tools, or a request's, in the shape of any of the three APIs."""
    try:
        data: Any = decode_json(read_text(Path(file)))
        tools = [tool.get("function", tool) for tool in (data["tools"] if isinstance(data, dict) else data)]
        return {tool["name"]: dict(tool.get("parameters") or tool.get("input_schema") or {}) for tool in tools}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{file}: expected a JSON list of tools, or a request with `tools` ({error!r})") from error
