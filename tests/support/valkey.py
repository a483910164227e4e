"""A real Valkey from conda-forge, on loopback."""

import socket
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from examples.local import downloads, processes
from tests.support.proxy import eventually


@contextmanager
def valkey(*flags, port=None):
    program = downloads.conda_programs("valkey", "valkey-server", size="30 MB") / "valkey-server"
    port = port or processes.free_port()
    process = subprocess.Popen(
        [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *map(str, flags)], stdout=subprocess.DEVNULL
    )
    try:
        eventually(lambda: _listens(port))
        yield SimpleNamespace(url=f"redis://127.0.0.1:{port}", port=port, process=process)
    finally:
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
