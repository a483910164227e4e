"""What `serve` says on a system other than Linux, which is imitated by hiding Unix's modules from the command."""

import socket
import subprocess
import sys

import pytest

AS_ON_WINDOWS = """
import platform, sys
sys.modules.update(fcntl=None, resource=None, uvloop=None)
platform.system = lambda: "Windows"
from toolcall_proxy.cli.main import main
sys.exit(main())
"""


def serve(backend, *flags):
    """Start the proxy on a port that is taken, so that it exits after its checks."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--backend-url", backend.url, "--port", str(taken.getsockname()[1]), *flags
        return subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, "serve", *flags], capture_output=True, text=True)


@pytest.mark.slow
def test_several_workers_are_refused_in_one_line(backend):
    result = serve(backend, "--workers", "2")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "several workers need a Unix system; set --workers 1" in line


@pytest.mark.slow
def test_one_worker_gets_a_warning_and_goes_on(backend):
    warning, error = serve(backend).stderr.splitlines()
    assert "tested only on Linux, and this system is Windows" in warning
    assert "cannot listen" in error
