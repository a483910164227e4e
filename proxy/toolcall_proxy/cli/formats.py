"""`toolcall-proxy formats`"""

from argparse import Namespace

from toolcall_proxy.cli import config
from toolcall_proxy.cli.terminal import print_json, print_row
from toolcall_proxy.formats.catalogue import Catalogue, format_file
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.detection import derived_format
from toolcall_proxy.templates.template import JinjaTemplate


def run(flags: Namespace) -> int:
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
                print_row(
                    f"  {listed[0]}", format.models + (f"\nalso: {', '.join(listed[1:])}" if listed[1:] else ""), 28
                )
    return 0


def _derived_file(place: str) -> str:
    format = derived_format(JinjaTemplate(sources.load(place)))
    usage = f"--format-file FILE --tool-call-parser {format.name}"
    return f"# Derived from a chat template. Use it with {usage}\n{format_file(format)}"
