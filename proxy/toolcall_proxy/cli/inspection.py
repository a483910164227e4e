"""The commands `parse`, `render` and `formats`, which show what the proxy would do without generating anything."""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from toolcall_proxy import config
from toolcall_proxy.agents.interruptions import read_request
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.captures import capture_file
from toolcall_proxy.captures.capture_file import Capture, TurnAttempt
from toolcall_proxy.cli.terminal import print_json, print_row
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json, Schema, decode_json, read_body
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import convert, read_text
from toolcall_proxy.formats.catalogue import Catalogue, format_file
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.models import loading
from toolcall_proxy.models.registry import ServedModels
from toolcall_proxy.parsing.parser import FormatParser
from toolcall_proxy.settings import Settings
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.detection import derived_format
from toolcall_proxy.templates.template import JinjaTemplate


def run(flags: Namespace) -> int:
    commands = {"parse": _parse, "render": _render, "formats": _formats}
    return commands[flags.command](flags)


def _parse(flags: Namespace) -> int:
    """Show how a model's raw output, or each generation in a capture, is parsed."""
    settings = config.load(vars(flags), needs_backend=False)
    catalogue, text = Catalogue(settings.format_file), read_text(Path(flags.file), newline="")
    # If every line ends in CRLF, the file was saved on Windows. Otherwise any CR is the model's own.
    if not flags.keep_crlf and text.count("\n") == text.count("\r\n"):
        text = text.replace("\r\n", "\n")
    capture = capture_file.read(text, flags.file) or _capture_of_text(text, settings, catalogue)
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
    respelled = any(repair.kind == "respelled_name" for repair in capture.faults)
    first, *later = (
        _parse_generation(format, tools, generation, flags, respell_names=respelled)
        for generation in capture.attempts()
    )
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


def _parse_generation(
    format: Format, tools: dict[str, Schema], generation: TurnAttempt, flags: Namespace, *, respell_names: bool
) -> Json:
    start = Start.REASONING if flags.in_reasoning else generation.start or Start.TURN
    parser = FormatParser(format, tools, start, respell_names=respell_names)
    answer = fold(parser.feed(generation.raw) + parser.finish(flags.finish or generation.finish or "length"))
    return ({"cause": generation.cause} if generation.cause else {}) | {
        "reasoning": answer.reasoning,
        "content": answer.content,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in answer.calls],
        "repairs": answer.repairs,
        "finish_reason": answer.finish.reason,
    }


def _capture_of_text(text: str, settings: Settings, catalogue: Catalogue) -> Capture:
    """Wrap raw text in a capture, with the format that the settings name or imply."""
    model = settings.models[0]
    name, reasoning = model.tool_call_parser, model.reasoning_parser
    if name == "auto":
        source = loading.check_settings(model, catalogue)
        if not source:
            raise SetupError("the text's format is unknown; give --tool-call-parser or --chat-template")
        capabilities, _ = loading.probe_offline(model, catalogue, source)
        name, reasoning = capabilities.format.name, capabilities.reasoning_parser
    return Capture(format=name, reasoning_parser=reasoning, tools=_AnyTool(), raw=text, finish="stop")


def _read_tools(file: str) -> dict[str, Schema]:
    """Read a list of tools, or the tools of a request, in the shape of any of the three APIs."""
    try:
        data: Any = decode_json(read_text(Path(file)))
        tools = [tool.get("function", tool) for tool in (data["tools"] if isinstance(data, dict) else data)]
        return {tool["name"]: dict(tool.get("parameters") or tool.get("input_schema") or {}) for tool in tools}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{file}: expected a JSON list of tools, or a request with `tools` ({error!r})") from error


class _AnyTool(dict[str, Schema]):
    """Used when no tools are given. It accepts every name as a tool that has no schema."""

    def __contains__(self, name: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return True


def _render(flags: Namespace) -> int:
    """Print the exact prompt for a request."""
    models = ServedModels(config.load(vars(flags), needs_backend=False))
    api = next(api for api in (CHAT, RESPONSES, MESSAGES) if api.name == flags.api)
    chat, _ = read_request(api, read_body(read_text(Path(flags.file)).encode()))
    prompt = asyncio.run(_render_prompt(models, chat))
    if flags.json:
        print_json(
            {
                "prompt": prompt.text,
                "format": prompt.capabilities.format.name,
                "start": prompt.completion.start,
                "stop": prompt.stop,
                "grammar": prompt.grammar,
            }
        )
    else:
        sys.stdout.buffer.write(prompt.text.encode())
    return 0


async def _render_prompt(models: ServedModels, chat: Chat) -> Prompt:
    """Render for the model's backend or, if none is set, with the named template alone."""
    model = await models.select(chat.model)
    host, chat = model.host, model.with_defaults(chat)
    if not host.settings.backend_url:
        if not host.named_template:
            raise SetupError("there is no template to render; give --chat-template or --backend-url")
        return loading.render_offline(host.settings, host.catalogue, host.named_template, chat)
    try:
        await host.read_list()
        loaded = await host.find(chat.model).ready()
        return await asyncio.to_thread(loaded.render, loaded.resolve(chat))
    finally:
        for backend in models.backends:
            await backend.http.close()


def _formats(flags: Namespace) -> int:
    """List the formats, or print the format that a chat template implies."""
    if flags.derive:
        print(_derived_file(flags.derive), end="")
        return 0
    formats = Catalogue(config.load(vars(flags), needs_backend=False).format_file).formats
    if flags.json:
        keys = ("names", "reasoning_names", "models", "checked", "examples")
        print_json([{key: getattr(format, key) for key in keys} for format in formats])
        return 0
    for title, names in (("--tool-call-parser", "names"), ("\n--reasoning-parser", "reasoning_names")):
        print(title)
        for format in formats:
            if listed := getattr(format, names):
                aliases = f"\nalso: {', '.join(listed[1:])}" if listed[1:] else ""
                print_row(f"  {listed[0]}", format.models + aliases, 28)
    return 0


def _derived_file(place: str) -> str:
    format = derived_format(JinjaTemplate(sources.load(place)))
    usage = f"--format-file FILE --tool-call-parser {format.name}"
    return f"# Derived from a chat template. Use it with {usage}\n{format_file(format)}"
