"""Servers as child processes on loopback, which end with the block that started them."""

import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_for(self, path: str, seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                _DIRECT.open(self.url + path, timeout=5).close()
                return
            except OSError:
                time.sleep(0.02)
        raise RuntimeError(f"{self.url}{path} never answered. The server's log ends:\n{self.log[-2000:]}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command: Sequence[object], port: int, path: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """The server, once `path` answers with 200."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=env)
        try:
            server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
            server.wait_for(path)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def proxy(*flags: object, port: int | None = None, wait_for: str = "/ready") -> AbstractContextManager[Server]:
    port = port or free_port()
    return running([Path(sys.executable).with_name("toolcall-proxy"), "serve", "--port", port, *flags], port, wait_for)


def llama_cpp(program: Path, model: Path, *flags: object) -> AbstractContextManager[Server]:
    port = free_port()
    return running([program, "--model", model, "--host", "127.0.0.1", "--port", port, *flags], port, "/health")
