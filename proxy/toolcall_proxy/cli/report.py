"""The command `report`, which turns a folder of captures into one HTML page."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from toolcall_proxy import config
from toolcall_proxy.captures import capture_file, cases, page
from toolcall_proxy.cli.terminal import print_row
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.formats.catalogue import Catalogue


def run(flags: Namespace) -> int:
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
