"""What several workers share, and how all of it ends with their parent process, even after a `kill -9`."""

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from proxy.core.errors import SetupError
from proxy.memory import shared
from proxy.memory.sqlite import IN_PROCESS, Sqlite
from proxy.settings import Settings

_PREFIX, _SUFFIX = "toolcall-proxy-", ".run"
_MAX_SOCKET_PATH = 103  # That is the limit of macOS; Linux allows 107 bytes.


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    """A private folder for the workers' metrics and the store's socket. Those that a killed proxy left are removed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if any(folder.iterdir()):  # An empty one may be so new that its proxy has not locked it yet.
                with _locked(folder):
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX) as ours, _locked(Path(ours)):
        yield ours


@contextlib.contextmanager
def shared_store(settings: Settings, folder: str) -> Iterator[Settings]:
    """Gives the workers' settings. If the store is `memory`, this process holds it for them."""
    if settings.store != "memory":
        yield settings
        return
    socket_path = os.path.join(folder, "s")
    if len(os.fsencode(socket_path)) > _MAX_SOCKET_PATH:
        raise SetupError(f"the path {socket_path} is too long for the workers' socket; set TMPDIR to a shorter one")
    with shared.offered(Sqlite(IN_PROCESS, settings.store_lifetime, settings.store_bytes), socket_path) as place:
        yield replace(settings, store=place)


def exit_with_parent(folder: str) -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises OSError if a running proxy holds the lock. The system releases it when that process dies."""
    import fcntl  # Windows lacks it, and runs one worker only.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
