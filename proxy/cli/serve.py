"""`toolcall-proxy serve`"""

from argparse import Namespace

from proxy.cli import config
from proxy.server.run import serve


def run(flags: Namespace) -> int:
    serve(config.load(vars(flags)))
    return 0
