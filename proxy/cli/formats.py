"""`toolcall-proxy formats`"""

from argparse import Namespace

from proxy.cli import config
from proxy.cli.terminal import print_json, print_row
from proxy.formats.catalogue import Catalogue


def run(flags: Namespace) -> int:
    formats = Catalogue(config.load(vars(flags), needs_backend=False).format_file).formats
    if flags.json:
        keys = ("names", "reasoning_names", "models", "checked", "examples")
        print_json([{key: getattr(format, key) for key in keys} for format in formats])
        return 0
    for title, names in (("--tool-call-parser", "names"), ("\n--reasoning-parser", "reasoning_names")):
        print(title)
        for format in formats:
            if listed := getattr(format, names):
                print_row(
                    f"  {listed[0]}", format.models + (f"\nalso: {', '.join(listed[1:])}" if listed[1:] else ""), 28
                )
    return 0
