"""The commands `parse`, `render`, `formats` and `report`, which show what the proxy does without generating text."""

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from toolcall_proxy import config
from toolcall_proxy.agents.interruptions import read_request
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.apis.messages.reader import MESSAGES
from toolcall_proxy.apis.responses.reader import RESPONSES
from toolcall_proxy.captures import capture_file, cases, page
from toolcall_proxy.captures.capture_file import Capture, Sent, TurnAttempt
from toolcall_proxy.captures.recording import what_was_sent
from toolcall_proxy.captures.replay import replay
from toolcall_proxy.cli.terminal import print_json, print_row
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.chat import Chat
from toolcall_proxy.core.client_json import Json, Schema, decode_json, read_body
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import read_text
from toolcall_proxy.formats.catalogue import Catalogue, format_file
from toolcall_proxy.formats.definition import Format
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.models import loading
from toolcall_proxy.models.registry import ServedModels
from toolcall_proxy.settings import Settings
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.detection import derived_format
from toolcall_proxy.templates.template import JinjaTemplate


def run(flags: Namespace) -> int:
    commands = {"parse": _parse, "render": _render, "formats": _formats, "report": _report}
    return commands[flags.command](flags)


def _parse(flags: Namespace) -> int:
    """Show how a model's raw output is parsed, or what the client got of the answer in a capture."""
    settings, file = config.load(vars(flags), needs_backend=False), _input_file(flags)
    catalogue, text = Catalogue(settings.format_file), read_text(file, newline="")
    # If every line ends in CRLF, the file was saved on Windows. Otherwise any CR is the model's own.
    if not flags.keep_crlf and text.count("\n") == text.count("\r\n"):
        text = text.replace("\r\n", "\n")
    capture = capture_file.read(text, file) or _capture_of_text(text, settings, catalogue)
    named = None if flags.tool_call_parser == "auto" else flags.tool_call_parser
    format = capture.adapted(catalogue.find(named), catalogue) if named else capture.find_format(catalogue)
    format = catalogue.with_reasoning(format, flags.reasoning_parser or "auto")
    # The recorded generations answered one reading of the text. Another reading can be tried only on the final text.
    reads_anew = any((named, flags.reasoning_parser, flags.tools, flags.in_reasoning, flags.finish))
    if capture.recording and not reads_anew:
        sent, repairs = asyncio.run(replay(capture, capture.recording, format))
        first, later = _answer_fields(sent) | {"repairs": repairs}, []
    else:
        capture = replace(capture, tools=_read_tools(flags.tools)) if flags.tools else capture
        first, *later = (_parse_generation(capture, format, generation, flags) for generation in capture.attempts())
    recorded = _answer_fields(capture.sent) if capture.sent else {}
    differs = any(first.get(key) != value for key, value in recorded.items())
    extras = {
        "file": flags.id and str(file),
        "proxy_version": capture.proxy_version,
        "rewinds": to_builtins(capture.rewinds),
        "tries": later,
        "sent": differs and recorded,
    }
    shown = {"format": format.name} | first | {key: value for key, value in extras.items() if value}
    if flags.json:
        print_json(shown)
    else:
        _print_parsed(shown)
    return 0


def _input_file(flags: Namespace) -> Path:
    if flags.id:
        return capture_file.find(Path(flags.file), flags.id)
    if Path(flags.file).is_dir():
        raise SetupError(f"{flags.file} is a folder; name a file, or choose one of its captures with --id")
    return Path(flags.file)


def _parse_generation(capture: Capture, format: Format, generation: TurnAttempt, flags: Namespace) -> Json:
    parser = capture.parser(format, Start.REASONING if flags.in_reasoning else generation.start)
    events = parser.feed(generation.raw) + parser.finish(flags.finish or generation.finish or "length")
    cause = {"cause": generation.cause} if generation.cause else {}
    return cause | _answer_fields(what_was_sent(events)) | {"repairs": fold(events).repairs}


def _answer_fields(sent: Sent) -> Json:
    calls = [
        {"name": call.name, "arguments": call.arguments} | ({} if call.complete else {"complete": False})
        for call in sent.calls
    ]
    fields = {"reasoning": sent.reasoning, "content": sent.content, "tool_calls": calls, "finish_reason": sent.finish}
    return fields | ({"error": to_builtins(sent.error)} if sent.error else {})


def _print_parsed(shown: Json) -> None:
    for label, key in (("file", "file"), ("recorded by", "proxy_version"), ("format", "format")):
        if key in shown:
            print_row(label, shown[key])
    for rewind in shown.get("rewinds", ()):
        print_row("rewind", "{cause} at {keep}, {outcome}: {written!r}".format_map(rewind))
    for answer in (shown, *shown.get("tries", ())):
        _print_answer(answer)
    if "sent" in shown:
        print("\nThat differs from what the client got at the time:")
        _print_answer(shown["sent"])


def _print_answer(answer: Json) -> None:
    rows = [("again", answer.get("cause")), ("reasoning", answer["reasoning"]), ("content", answer["content"])]
    for call in answer["tool_calls"]:
        rows.append(("call" if call.get("complete", True) else "half a call", f"{call['name']} {call['arguments']}"))
    rows += [*(("repair", kind) for kind in answer.get("repairs", ())), ("finish", answer["finish_reason"])]
    if error := answer.get("error"):
        rows.append(("error", f"{error['code']} {error['message']}".rstrip()))
    for label, value in rows:
        if value:
            print_row(label, value)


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
    """Print the exact prompt for a request, or for the request in a capture."""
    models = ServedModels(config.load(vars(flags), needs_backend=False))
    text = read_text(file := _input_file(flags))
    if (capture := capture_file.read(text, file)) and capture.request is None:
        raise SetupError(f"{file}: this capture holds no request, but its key `prompt` holds the prompt")
    api = {api.name: api for api in (CHAT, RESPONSES, MESSAGES)}.get(capture.api if capture else flags.api, CHAT)
    chat, _ = read_request(api, capture.request if capture else read_body(text.encode()))
    agent_mode = bool(capture and capture.recording and capture.recording.options.agent_mode)
    prompt = asyncio.run(_render_prompt(models, chat, agent_mode=agent_mode))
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


async def _render_prompt(models: ServedModels, chat: Chat, *, agent_mode: bool) -> Prompt:
    """Render for the model's backend or, if none is set, with the named template alone."""
    model = await models.select(chat.model)
    host, chat = model.host, model.with_defaults(chat, agent_mode=agent_mode)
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


def _report(flags: Namespace) -> int:
    format_files = config.load(vars(flags), needs_backend=False).format_file
    catalogue, output = Catalogue(format_files), Path(flags.output).expanduser()
    paths = (Path(given).expanduser() for given in flags.captures)
    files = {file.resolve(): file for path in paths for file in capture_file.files_at(path)}
    if output.resolve() in files:
        raise SetupError(f"{output}: the report would overwrite one of its captures; choose another --output")
    loaded, skipped = asyncio.run(_load(files.values(), catalogue))
    _write_privately(output, page.render(loaded, skipped, format_files))
    print_row("answers", f"{len(loaded):,}, of which {sum(bool(case.faults) for case in loaded):,} with a fault")
    print_row("report", str(output))
    return 0


async def _load(files: Iterable[Path], catalogue: Catalogue) -> tuple[list[cases.Case], list[str]]:
    """Return the cases, and the reason for each file that was skipped."""
    loaded, skipped = list[cases.Case](), list[str]()
    for file in files:
        try:
            loaded.append(await cases.load(file, catalogue))
        except SetupError as error:
            skipped.append(str(error))
            print_row("skipped", str(error))
    return loaded, skipped


def _write_privately(path: Path, pieces: Iterable[str]) -> None:
    """Write a file that only its owner can read, since the report quotes prompts."""
    try:
        with open(path, "w", encoding="utf-8", newline="\n", opener=partial(os.open, mode=0o600)) as file:
            # An existing file would keep its old mode. A device, such as /dev/stdout, must not be changed.
            if path.is_file():
                path.chmod(0o600)
            file.writelines(pieces)
    except OSError as error:
        raise SetupError(f"{path}: cannot write the report: {error.strerror}") from error
