"""Compares a model's calls through its engine's chat route, through /v1 and through /agent/v1.

Any setting of the model, such as --chat-template, goes to the proxy.
"""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from benchmarks.evaluation import questions, slips, tasks
from benchmarks.evaluation.routes import routes_to
from examples.local import downloads, processes
from toolcall_proxy import config

PARTS = ("questions", "slips", "tasks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--backend-url", help="without one, llama.cpp is started with granite-4.0-350m")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS, help="default: all")
    parser.add_argument("--sample", type=int, default=8, help="questions, of 1,000 (default 8)")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0, 1], help="of the questions (default 0 1)")
    parser.add_argument("--slips", type=int, help="only the first so many recorded calls")
    parser.add_argument("--slips-file", type=Path, help="recorded first if it does not exist (default: one a model)")
    parser.add_argument("--tasks", type=int, help="only the first so many tasks")
    parser.add_argument("--rounds", type=int, default=1, help="seeds for each recorded call and task (default 1)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=1024, help="raise it for a model that thinks")
    parser.add_argument("--report", type=Path, help="write an HTML report of the proxy's answers to this file")
    options, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped too
    with ExitStack() as stack:
        url = options.backend_url or stack.enter_context(_local_engine()).url
        flags += ["--backend-url", url]
        settings, captures = _settings(flags), stack.enter_context(tempfile.TemporaryDirectory())
        with processes.proxy(*flags, *(["--capture-dir", captures] if options.report else [])) as proxy:
            routes = routes_to(url, settings["backend_api_key"], proxy.url)
            print(f"## {(model := routes['`/v1`'].model)}")
            if "questions" in options.parts:
                questions.run(routes, options)
            if "slips" in options.parts:
                own = Path("build", re.sub(r"[^\w.-]", "_", model) + ".slips.jsonl")
                slips.run(settings, options.slips_file or (own if options.backend_url else slips.RECORDED), options)
            if "tasks" in options.parts:
                tasks.run(routes, options)
        if options.report:
            command = Path(sys.executable).with_name("toolcall-proxy")
            subprocess.run([command, "report", captures, "--output", options.report], check=True)


def _settings(flags: list[str]) -> dict[str, object]:
    parser = argparse.ArgumentParser(prog="make eval", allow_abbrev=False)
    config.add_flags(parser, tuple(config.OPTIONS))
    return vars(parser.parse_args(flags))


def _local_engine() -> AbstractContextManager[processes.Server]:
    return processes.llama_cpp(downloads.llama_server(), downloads.granite(), "--ctx-size", 4096, "--parallel", 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except RuntimeError as error:
        sys.exit(str(error))
