"""Compares a model's calls through its engine's chat route, through /v1 and through /agent/v1.

Without --backend-url, llama.cpp is started with granite-4.0-350m. The model's settings go to the proxy.
"""

import argparse
import asyncio
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.evaluation import questions, retries, tasks
from examples.local import downloads, processes
from toolcall_proxy import config
from toolcall_proxy.comparison.routes import open_routes
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.settings import Settings

PARTS = ("questions", "retries", "tasks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS, help="default: all")
    parser.add_argument("--sample", type=int, default=8, help="questions, of 1,000 (default 8)")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0, 1], help="of the questions (default 0 1)")
    parser.add_argument("--malformed-calls", type=int, help="retry only the first so many recorded calls")
    parser.add_argument(
        "--malformed-file", type=Path, help="recorded first if it does not exist (default: one for each model)"
    )
    parser.add_argument("--tasks", type=int, help="only the first so many tasks")
    parser.add_argument("--rounds", type=int, default=1, help="seeds for each recorded call and task (default 1)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=1024, help="raise it for a model that thinks")
    parser.add_argument("--report", type=Path, help="write an HTML report of the proxy's answers to this file")
    config.add_flags(parser, (*config.MODEL_OPTIONS, "format_file"))
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped too
    with ExitStack() as stack:
        url = options.backend_url or stack.enter_context(_local_engine()).url
        captures = stack.enter_context(tempfile.TemporaryDirectory()) if options.report else None
        asyncio.run(_evaluate(config.load(vars(options) | {"backend_url": url, "capture_dir": captures}), options))
        if options.report:
            command = [sys.executable, "-m", "toolcall_proxy", "report", captures, "--output", options.report]
            subprocess.run(command, check=True)


async def _evaluate(settings: Settings, options: argparse.Namespace) -> None:
    async with open_routes(settings) as routes:
        by_name = {
            "The engine's chat route": routes.engine,
            "`/v1`": routes.proxy,
            "`/agent/v1`": replace(routes.proxy, path="/agent/v1/chat/completions"),
        }
        print(f"## {routes.model.name}")
        if "questions" in options.parts:
            await questions.run(by_name, options)
        if "retries" in options.parts:
            own = Path("build", re.sub(r"[^\w.-]", "_", routes.model.name) + ".malformed_calls.jsonl")
            file = options.malformed_file or (own if options.backend_url else retries.RECORDED)
            await retries.run(routes.model, file, options)
        if "tasks" in options.parts:
            await tasks.run(by_name, routes.loaded.capabilities.format, options)


def _local_engine() -> AbstractContextManager[processes.Server]:
    return processes.llama_cpp(downloads.llama_server(), downloads.granite(), "--ctx-size", 4096, "--parallel", 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (RuntimeError, SetupError, RequestError) as error:
        sys.exit(str(error))
