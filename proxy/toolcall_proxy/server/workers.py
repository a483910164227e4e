"""Supervises several workers. They get their settings and store from the parent process, and exit when it does."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client, Listener
from pathlib import Path

import msgspec
import uvicorn
from msgspec.structs import replace
from uvicorn.supervisors import Multiprocess

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.memory.sqlite import IN_PROCESS, Sqlite, serve_to_workers
from toolcall_proxy.server import logs
from toolcall_proxy.server.metrics import SHARED_FOLDER
from toolcall_proxy.server.service import ReadSettings, read_new_settings
from toolcall_proxy.settings import Settings

_PREFIX, _SUFFIX = "toolcall-proxy-", ".run"
_STORE_SOCKET, _SETTINGS_SOCKET = "s", "c"
_MAX_SOCKET_PATH = 103  # That is the limit of macOS; Linux allows 107 bytes.


def supervise(config: uvicorn.Config, sockets: list[socket.socket], settings: Settings, reread: ReadSettings) -> None:
    """Run the workers until a signal stops them."""
    with shared_folder() as folder, _shared_store(settings, folder) as store:
        os.environ[SHARED_FOLDER] = folder
        supervisor = _Supervisor(config, sockets, settings, reread)
        with _offered_settings(lambda: replace(supervisor.settings, store=store), folder):
            supervisor.run()


def settings_from_parent() -> Settings:
    with Client(_socket_path(os.environ[SHARED_FOLDER], _SETTINGS_SOCKET)) as parent:
        return msgspec.json.decode(parent.recv_bytes(), type=Settings)


def exit_with_parent() -> None:
    """Make this worker exit when its parent does, even if the parent gets SIGKILL."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            shutil.rmtree(os.environ[SHARED_FOLDER], ignore_errors=True)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    """Make a private folder for the workers' metrics and sockets, and remove the folders that killed proxies left."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if any(folder.iterdir()):  # An empty folder may be so new that its proxy has not locked it yet.
                with _locked(folder):
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX) as ours, _locked(Path(ours)):
        yield ours


class _Supervisor(Multiprocess):
    """Tells the workers to reload on SIGHUP. uvicorn's own supervisor would replace them, and so end their streams."""

    def __init__(
        self, config: uvicorn.Config, sockets: list[socket.socket], settings: Settings, reread: ReadSettings
    ) -> None:
        super().__init__(config, sockets)
        self.settings, self._reread = settings, reread

    def handle_hup(self) -> None:
        if found := read_new_settings(self._reread, self.settings):
            self.settings = found[0]
            logs.configure(self.settings.log_format, self.settings.log_level)
            for worker in multiprocessing.active_children():
                if worker.pid:  # A worker that is still starting dies of this signal, and is replaced.
                    os.kill(worker.pid, signal.SIGHUP)


@contextlib.contextmanager
def _offered_settings(current: Callable[[], Settings], folder: str) -> Iterator[None]:
    """Serve the current settings to the workers over a socket, which unlike a file keeps API keys off the disk.

    Only the parent reads the config file, so that all workers have the same settings.
    """

    def answer() -> None:
        with contextlib.suppress(OSError):  # This ends the thread once the listener is closed.
            while True:
                with listener.accept() as worker, contextlib.suppress(OSError):
                    worker.send_bytes(msgspec.json.encode(current()))

    with Listener(_socket_path(folder, _SETTINGS_SOCKET), backlog=128) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield


@contextlib.contextmanager
def _shared_store(settings: Settings, folder: str) -> Iterator[str]:
    """Yield the workers' `store` setting. If the store is `memory`, the parent process holds it for all of them."""
    if settings.store != "memory":
        yield settings.store
        return
    store = Sqlite(IN_PROCESS, settings.store_lifetime, settings.store_bytes)
    with serve_to_workers(store, _socket_path(folder, _STORE_SOCKET)) as place:
        yield place


def _socket_path(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise SetupError(f"the path {path} is too long for the workers' socket; set TMPDIR to a shorter one")
    return path


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, or raise OSError if a running proxy has locked it. A lock is released when its process dies."""
    import fcntl  # Windows lacks this module, and runs only one worker.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
