"""The command `compare`, which prints how the engine's own chat route and the proxy do with the same conversations."""

import asyncio
import math
from argparse import Namespace

from toolcall_proxy import __version__, config
from toolcall_proxy.cli.terminal import Progress, print_json, print_row
from toolcall_proxy.comparison import scoring
from toolcall_proxy.comparison.conversations import Player
from toolcall_proxy.comparison.routes import open_routes
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.settings import Settings

_MAX_SHOWN_CHARACTERS = 160


def run(flags: Namespace) -> int:
    if not 0 <= flags.pause < math.inf:
        raise SetupError("--pause: expected a number of seconds, 0 or more")
    result = asyncio.run(_compare(config.load(vars(flags)), flags.pause))
    if flags.json:
        print_json(result)
    else:
        _print(result)
    return 0


async def _compare(settings: Settings, pause: float) -> Json:
    async with open_routes(settings) as routes:
        with Progress() as progress:
            engine, proxy = await Player(routes, pause, progress.show).play()
    backend, format = routes.loaded.backend.name, routes.loaded.capabilities.format
    rows = scoring.rows(engine, proxy, format)
    return {
        "version": __version__,
        "model": routes.model.name,
        "backend": backend,
        "format": format.name,
        "pause": pause,
        "rows": [row._asdict() for row in rows],
        "verdict": scoring.verdict(rows),
        "notes": [*scoring.notes(engine, proxy, backend)],
        "faults": [
            {"side": side.name, "request": f"{exchange.conversation}, {exchange.step}", "got": got}
            for side in (engine, proxy)
            for exchange, got in scoring.faults(side, format)
        ],
    }


def _print(result: Json) -> None:
    print_row("", "{model} on {backend}, format {format}, pause {pause:g} s\n".format_map(result), 0)
    print(f"{'':36}{'Engine':>10}{'Proxy':>10}   Better")
    for row in result["rows"]:
        better = "" if row["better"] in ("same", None) else row["better"]
        print(f"{row['name']:36}{_cell(row, 'engine'):>10}{_cell(row, 'proxy'):>10}   {better}".rstrip())
    print("", result["verdict"], *result["notes"], sep="\n")
    if result["faults"]:
        print("\nWhat went wrong:")
    shown = set()  # An engine that refuses tools gives the same error ten times.
    for fault in result["faults"]:
        side, got = fault["side"], fault["got"]
        if (side, got) not in shown:
            shown.add((side, got))
            repeats = sum((other["side"], other["got"]) == (side, got) for other in result["faults"]) - 1
            request = fault["request"] + (f", and {repeats} more" if repeats else "")
            ending = "..." if len(got) > _MAX_SHOWN_CHARACTERS else ""
            print_row(side, f"{request}: {got[:_MAX_SHOWN_CHARACTERS]}{ending}", 8)


def _cell(row: Json, side: str) -> str:
    if (value := row[side]) is None:
        return "unknown"
    if row["out_of"]:
        return f"{value} of {row['out_of']}"
    return f"{value:.2f} {row['unit']}" if row["unit"] else f"{value:,}"
