"""Running the application under uvicorn, in one worker or several."""

import contextlib
import gc
import logging
import signal
import socket
import sys
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from toolcall_proxy.captures import capture_file
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.server import workers
from toolcall_proxy.server.app import create_app
from toolcall_proxy.server.connection import Connection
from toolcall_proxy.server.reloading import ReadSettings
from toolcall_proxy.server.service import Service, configure_process
from toolcall_proxy.settings import Settings

log = logging.getLogger(__name__)

_OPEN_FILES = 65536
UVICORN_OPTIONS: dict[str, Any] = {
    "http": Connection,
    "loop": "toolcall_proxy.server.loop:Loop" if find_spec("uvloop") else "asyncio",
    "ws": "none",
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "backlog": 4096,
    "timeout_keep_alive": 75,  # This outlasts a load balancer's, which would otherwise meet closed connections.
    "timeout_worker_healthcheck": 60,  # The default of 5 kills a worker that is only short of CPU.
    "timeout_graceful_shutdown": 2,  # Open streams have drained before this begins.
}


def serve(settings: Settings, reread: ReadSettings) -> None:
    """`reread` gives the settings anew on SIGHUP."""
    configure_process(settings)
    service = Service(settings)  # The parent of several workers does this too, to find mistakes before they start.
    if settings.capture_dir:
        capture_file.prepare(settings.capture_dir)
    _check_address(settings)
    _raise_open_file_limit()
    log.info("the store is %s; API keys: %s", _without_login(settings.store), service.keys)
    log.info("listening on http://%s:%d", settings.host, settings.port)
    options: dict[str, Any] = UVICORN_OPTIONS | {"host": settings.host, "port": settings.port}
    # uvicorn raises the signal again when it has stopped. Having drained, the process should exit with 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if settings.workers == 1:
        uvicorn.run(_application(service, reread), **options)
    else:
        config = uvicorn.Config(f"{__name__}:worker_application", factory=True, workers=settings.workers, **options)
        workers.supervise(config, settings, reread)


def worker_application() -> ASGIApp:
    workers.exit_with_parent()
    settings = workers.settings_from_parent()
    configure_process(settings)
    return _application(Service(settings), workers.settings_from_parent)


def _application(service: Service, reread: ReadSettings) -> ASGIApp:
    app = create_app(service, reread)
    sys.setswitchinterval(0.001)  # While a thread renders, the event loop waits this long after each system call.
    gc.freeze()  # Otherwise a full collection walks every imported module, and all streams pause for it.
    return app


def _without_login(store: str) -> str:
    if "://" not in store:
        return store
    url = urlsplit(store)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _check_address(settings: Settings) -> None:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise SetupError(
            f"cannot listen on {settings.host}:{settings.port}: {error.strerror}; change --host or --port"
        ) from error


def _raise_open_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
