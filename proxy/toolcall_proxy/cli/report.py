"""The command `report`, which turns a folder of captures into one HTML page."""

import os
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from toolcall_proxy import config
from toolcall_proxy.captures import cases, page
from toolcall_proxy.cli.terminal import print_row
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.formats.catalogue import Catalogue


def run(flags: Namespace) -> int:
    format_files = config.load(vars(flags), needs_backend=False).format_file
    catalogue, output = Catalogue(format_files), Path(flags.output).expanduser()
    files = {file.resolve(): file for given in flags.captures for file in _files(Path(given).expanduser())}
    if output.resolve() in files:
        raise SetupError(f"{output}: the report would overwrite one of its captures; choose another --output")
    loaded, skipped = list[cases.Case](), list[str]()
    for file in files.values():
        try:
            loaded.append(cases.load(file, catalogue))
        except SetupError as error:
            skipped.append(str(error))
            print_row("skipped", str(error))
    _write_privately(output, page.render(loaded, skipped, format_files))
    print_row("answers", f"{len(loaded):,}, of which {sum(bool(case.faults) for case in loaded):,} with a fault")
    print_row("report", str(output))
    return 0


def _files(path: Path) -> list[Path]:
    """List the captures at a path. Hidden files are skipped, since macOS and editors create such files."""
    try:
        files = sorted(path.iterdir())
    except NotADirectoryError:
        return [path]
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}; give the folder that --capture-dir names") from error
    return [file for file in files if file.suffix == ".json" and not file.name.startswith(".")]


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
