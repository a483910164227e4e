"""The entry point: it defines the arguments, runs the chosen command, and reports an error in one line."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from toolcall_proxy import __version__, config
from toolcall_proxy.cli.terminal import explain
from toolcall_proxy.core.errors import RequestError, SetupError, suggest

log = logging.getLogger(__name__)

_EXAMPLE = "example:\n  %(prog)s --backend-url http://127.0.0.1:8000"
_SERVE_EXAMPLES = f"""{_EXAMPLE}

Clients then use the base URL http://127.0.0.1:8090/v1. The engine, the model,
its chat template and its tool call format are detected, so the other flags
are rarely needed."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # prometheus_client reads these on import. Inherited values would mix in another process's counters.
    for name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
        os.environ.pop(name, None)
    try:
        flags, unknown = _parser().parse_known_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            hint = suggest(word, (option.flag for option in config.OPTIONS.values() if option.flag != word))
            raise SetupError(f"unknown argument {word}{hint or f'; see `toolcall-proxy {flags.command} --help`'}")
        return _run_command(flags)
    except (SetupError, RequestError) as error:
        print(f"toolcall-proxy: {explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run_command(flags: argparse.Namespace) -> int:
    """Import a command's module only when it runs, so that no command waits for the imports of another."""
    match flags.command:
        case "serve":
            return _serve(flags)
        case "check":
            from toolcall_proxy.cli.check import run
        case "compare":
            from toolcall_proxy.cli.compare import run
        case "connect":
            from toolcall_proxy.cli.connect import run
        case _:
            from toolcall_proxy.cli.inspection import run
    return run(flags)


def _serve(flags: argparse.Namespace) -> int:
    from toolcall_proxy.server import logs
    from toolcall_proxy.server.run import serve

    settings, unknown_variables = config.load_to_serve(vars(flags))
    logs.configure(settings.log_format, settings.log_level)
    for name in unknown_variables:
        log.warning("the variable %s is not a setting, and is ignored", name)
    serve(settings, reread=lambda: config.load_to_serve(vars(flags))[0])
    return 0


class _Parser(argparse.ArgumentParser):
    """Raises SetupError instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="toolcall-proxy", description="Exact tool calls and reasoning from any raw-text backend.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, options: tuple[str, ...], examples: str = "") -> argparse.ArgumentParser:
        """A command that needs a backend has examples, and a usage line that leaves out its dozens of flags."""
        added = commands.add_parser(
            name,
            help=help,
            usage="%(prog)s --backend-url URL [options]" if examples else None,
            description=f"{help}\n\n{examples}",
            epilog=f"Each setting is also an environment variable:\n--format-file is {config.PREFIX}FORMAT_FILE.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        config.add_flags(added, options)
        if name != "serve":
            added.add_argument("--json", action="store_true", help="print JSON")
        return added

    model_options = (*config.MODEL_OPTIONS, "format_file")
    command("serve", "run the proxy", tuple(config.OPTIONS), _SERVE_EXAMPLES)
    command("check", "test a backend step by step, up to a real tool call", model_options, _EXAMPLE)

    about = "compare the engine's own chat route with the proxy, on your model"
    compare = command("compare", about, (*model_options, "capture_dir"), _EXAMPLE)
    compare.add_argument(
        "--pause",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how long the user takes to ask the second question (default: %(default)s)",
    )

    parse = command(
        "parse",
        "show how a model's raw output, or a capture, is read",
        ("tool_call_parser", "reasoning_parser", "chat_template", "format_file"),
    )
    parse.add_argument("file", nargs="?", default="-", help="the text, or a capture (default: standard input)")
    parse.add_argument(
        "--tools",
        metavar="FILE",
        help="JSON with the offered tools, or a complete request; their schemas type the values",
    )
    parse.add_argument("--in-reasoning", action="store_true", help="the prompt left reasoning open")
    parse.add_argument("--keep-crlf", action="store_true", help="the model itself ended every line with CRLF")
    parse.add_argument("--finish", choices=["stop", "length"], help="why the text ended (default: stop)")

    render = command("render", "print the exact prompt for a request", model_options)
    render.add_argument("file", nargs="?", default="-", help="a JSON request, or a capture (default: standard input)")
    render.add_argument("--api", choices=["chat", "responses", "messages"], default="chat", help="the request's API")
    for reader in (parse, render):
        reader.add_argument("--id", help="the file is a folder: take the capture of this response, call or request")

    formats = command("formats", "list the formats, with their names and models", ("format_file",))
    formats.add_argument("--derive", metavar="TEMPLATE", help="print the format that this chat template implies")

    about = "turn captures into one HTML page of the model's faults and what was done about them"
    report = commands.add_parser("report", help=about, description=about, allow_abbrev=False)
    report.add_argument(
        "captures", nargs="+", metavar="CAPTURES", help="a folder that --capture-dir filled, or a capture"
    )
    report.add_argument("--output", required=True, metavar="FILE", help="the page to write; only you can read it")
    config.add_flags(report, ("format_file",))

    about = "print a coding agent's configuration for a running proxy"
    connect = commands.add_parser("connect", help=about, description=about, allow_abbrev=False)
    connect.add_argument("agent", help="codex, claude, opencode, qwen or pi")
    connect.add_argument("--url", default="http://127.0.0.1:8090", help="the proxy's address (default: %(default)s)")
    connect.add_argument("--model", help="the model, if the proxy serves several")
    connect.add_argument("--key", help="the proxy's API key, if it has one")
    connect.add_argument("--json", action="store_true", help="print JSON")
    return parser
