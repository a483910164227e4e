"""Runs the benchmarks, and prints their tables as Markdown."""

import argparse
import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import uvloop

from benchmarks import cache, costly, parsers, peers, turns, workloads
from benchmarks.load import Load
from benchmarks.plot import plot
from benchmarks.tables import table
from examples.local import processes
from tests.support.templates import DROPS_REASONING

TEMPLATE = Path(__file__).with_name("template.jinja")
ROUNDS, SERVICE_ROUNDS = 3, 7


def measured(module: str, names: tuple[str, ...], *arguments: object) -> dict:
    """What a benchmark module prints in each name's environment, if there is one.

    The names take turns, and each figure is the least of the rounds, since a shared machine has slow spells.
    """
    pythons = {name: sys.executable if name.startswith(("ours", "floor")) else peers.program(name) for name in names}
    best = {}
    for name in [name for name in names if pythons[name]] * ROUNDS:
        command = [pythons[name], "-m", f"benchmarks.{module}", name, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
        found = json.loads(done.stdout.splitlines()[-1])
        best[name] = _least(found, best.get(name, found))
    return best


def _least(one, other):
    return {key: _least(one[key], other[key]) for key in one} if isinstance(one, dict) else one and min(one, other)


def parser() -> None:
    costs = measured("parsers", ("floor", "ours", "transformers", "vllm", "sglang"))
    rows = [
        [
            format,
            name,
            *(
                "–" if not cell else f"> {cell[0]:,.0f}" if cell[1] else cell[0]
                for cell in costs[name][format].values()
            ),
        ]
        for format in workloads.FORMATS
        for name in costs
        if any(costs[name][format].values())
    ]
    table("The parser: CPU µs a delta", ["Format", "Parser", *costs["ours"]["hermes"]], rows)
    Path("build").mkdir(exist_ok=True)
    Path("build/parser-cost.svg").write_text(plot({name: costs[name]["qwen3_xml"] for name in costs}), encoding="utf-8")


def growth() -> None:
    ratios = {format: parsers.growth(format) for format in workloads.FORMATS}
    rows = ([format, *row.values()] for format, row in ratios.items())
    table(
        "Hostile text: the cost of a character at four times the length (1 is linear, 4 quadratic)",
        ["Format", *ratios["hermes"]],
        rows,
    )


def prompt_cache(templates: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (own := Path(folder, "drops reasoning.jinja")).write_text(DROPS_REASONING, encoding="utf-8")
        rows = (
            [path.stem, "returns" if returns else "drops", *cache.measure(path, returns_reasoning=returns)]
            for path in templates or [own]
            for returns in (True, False)
        )
        header = ["Template", "The client's reasoning", "The engine's own rendering", "The proxy", "Warming"]
        table("Prompt read while the client waits, as a multiple of the client's new text", header, rows)


def turn(templates: list[Path]) -> None:
    rows = (
        [path.stem, *("{:.1f} ({:.1f})".format(*turns.measure(api, path)) for api in turns.APIS)]
        for path in templates or [TEMPLATE]
    )
    table(f"A turn after {turns.TURNS}: CPU ms (and times what json needs)", ["Template", *turns.APIS], rows)


def history(templates: list[Path]) -> None:
    sides = ("ours", "transformers")
    rows = ([name, *costs.values()] for name, costs in measured("history", sides, "400,4000", TEMPLATE).items())
    table("A history with 40 tools: CPU ms", ["", "400 kB", "4 MB"], rows)
    if templates:
        costs = measured("history", sides, 400, *templates)
        rows = ([path.stem, *(side[f"{path.stem} 400"] or "–" for side in costs.values())] for path in templates)
        table("400 kB with other templates: CPU ms", ["Template", *costs], rows)


def costly_requests() -> None:
    rows = ([name, *costly.measure(body(), TEMPLATE.read_text())] for name, body in costly.BODIES.items())
    table("Costly requests", ["Beside a stream", "Status", "Longest gap, ms", "Peak MB"], rows)


def service() -> None:
    with ExitStack() as stack:

        def start(*command: object, path: str = "/health", env: dict | None = None) -> processes.Server:
            port = processes.free_port()
            return stack.enter_context(
                processes.running([port if word == "PORT" else word for word in command], port, path, env)
            )

        backend = start(sys.executable, "-m", "benchmarks.endpoints", "backend", "PORT")
        servers = {"byte relay": start(sys.executable, "-m", "benchmarks.endpoints", "relay", "PORT", backend.port)}
        flags, began = ("--backend-url", backend.url, "--chat-template", TEMPLATE), time.monotonic()
        servers["ours"] = stack.enter_context(processes.proxy(*flags))
        ready = time.monotonic() - began
        if router := peers.program("vllm-router", "vllm-router"):
            metrics = ("--prometheus-host", "127.0.0.1", "--prometheus-port", processes.free_port())
            servers["vllm-router"] = start(
                router, "--host", "127.0.0.1", "--port", "PORT", "--worker-urls", backend.url, *metrics
            )
        if litellm := peers.program("litellm", "litellm"):
            config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "litellm.yaml")
            model = {"model": "hosted_vllm/m", "api_base": f"{backend.url}/v1", "api_key": "unused"}
            config.write_text(json.dumps({"model_list": [{"model_name": "m", "litellm_params": model}]}))
            env = os.environ | {
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
                "LITELLM_MASTER_KEY": "sk-benchmark-on-loopback-0123456789",
            }
            servers["LiteLLM"] = start(
                litellm, "--config", config, "--host", "127.0.0.1", "--port", "PORT", path="/health/liveliness", env=env
            )
        loads = {name: Load(server, backend) for name, server in servers.items()}
        loads["ours, /agent/v1"] = Load(stack.enter_context(processes.proxy(*flags)), backend, "/agent/v1")
        uvloop.run(_compare(loads, Load(backend, backend)))
        two = stack.enter_context(processes.proxy(*flags, "--workers", 2))
        while two.log.count("is ready") < 2 and two.process.poll() is None:
            time.sleep(0.1)
        uvloop.run(_scale({1: Load(servers["ours"], backend), 2: Load(two, backend)}))
    print(f"\nReady {ready:.1f} s after the start.")


async def _compare(loads: dict[str, Load], direct: Load) -> None:
    """The proxies take turns, so that a change in the machine's speed hits them alike."""
    idle, rounds = {name: load.megabytes() for name, load in loads.items()}, {name: [] for name in loads}
    for _ in range(SERVICE_ROUNDS):
        _, *base = await direct.paced(100, 150)
        for name, load in loads.items():
            request, (token, memory) = await load.request(), await load.token()
            _, median, p99 = await load.paced(100, 150)
            rounds[name].append((token, request, median - base[0], p99 - base[1], memory))
    rows = []
    for name, figures in rounds.items():
        *costs, memory = zip(*figures, strict=True)
        rows.append([name, *map(statistics.median, costs), idle[name], max(memory)])  # later rounds reuse memory
    table(
        "The service",
        ["", "CPU µs a token", "CPU µs a request", "Added ms, median", "Added ms, p99", "Idle MB", "kB a stream"],
        rows,
    )


async def _scale(loads: dict[int, Load]) -> None:
    rows = [
        [workers, streams, *await load.paced(streams, 400)]
        for streams in (200, 400, 1000)
        for workers, load in loads.items()
    ]
    table(
        "Many streams at 50 tokens a second", ["Workers", "Streams", "Finished", "Lag ms, median", "Lag ms, p99"], rows
    )


def _stolen_seconds() -> float:
    """How long a virtual machine's cores had work and were not run. That shows as lag."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    parts = {"cache": lambda: prompt_cache(options.templates)}
    parts |= {"parser": parser, "growth": growth, "history": lambda: history(options.templates), "service": service}
    parts |= {"turn": lambda: turn(options.templates), "costly": costly_requests}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--install-peers", action="store_true")
    arguments.add_argument("--only", choices=parts, action="append")
    arguments.add_argument(
        "--templates", type=Path, nargs="+", default=[], help="chat templates, for cache, turn and history"
    )
    options = arguments.parse_args()
    if options.install_peers:
        peers.install()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    processor = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    )
    for name in options.only or parts:
        began, stolen = time.monotonic(), _stolen_seconds()
        parts[name]()
        share = (_stolen_seconds() - stolen) / (time.monotonic() - began) / os.cpu_count()
        print(f"\nThe host took {share:.1%} of the cores' time away.")
