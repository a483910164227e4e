"""Runs the application under uvicorn, in one worker or several. The process is ours here, and so are its signals."""

import asyncio
import contextlib
import errno
import gc
import logging
import platform
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from toolcall_proxy import __version__
from toolcall_proxy.captures import capture_file
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.server import workers
from toolcall_proxy.server.app import build_app
from toolcall_proxy.server.connection import Connection
from toolcall_proxy.server.service import ReadSettings, Service, configure_process
from toolcall_proxy.settings import Settings

log = logging.getLogger(__name__)

_OPEN_FILES = 65536
_HAS_UVLOOP = find_spec("uvloop") is not None  # It does not run on Windows.
_ACCEPTS_PER_ITERATION = 32
_REACHED_AT = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # A client cannot connect to a wildcard address.
UVICORN_OPTIONS: dict[str, Any] = {
    "http": Connection,
    "loop": "uvloop" if _HAS_UVLOOP else "asyncio",
    "ws": "none",
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "backlog": 4096,
    "timeout_keep_alive": 75,  # A load balancer's idle timeout must be the shorter, or it reuses closed connections.
    "timeout_worker_healthcheck": 60,  # The default of 5 kills a worker that is only short of CPU.
    "timeout_graceful_shutdown": 2,  # Open streams have drained before this begins.
}


def serve(settings: Settings, reread: ReadSettings) -> None:
    """Serve until a signal stops the proxy. On SIGHUP, `reread` is called to get the new settings."""
    _check_system(settings.workers)
    configure_process(settings)
    service = Service(settings)  # The parent of several workers does this too, to find mistakes before they start.
    if settings.capture_dir:
        capture_file.prepare(settings.capture_dir)
    _check_address(settings)
    _raise_open_file_limit()
    _log_start(service)
    options: dict[str, Any] = UVICORN_OPTIONS | {"host": settings.host, "port": settings.port}
    # uvicorn raises the signal again when it has stopped. Having drained, the process should exit with 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if settings.workers == 1:
        server = uvicorn.Server(uvicorn.Config(_application(service, reread), **options))
        server.run(with_duplicates(_bind(settings.host, settings.port)) if _HAS_UVLOOP else None)
    else:
        config = uvicorn.Config(f"{__name__}:worker_application", factory=True, workers=settings.workers, **options)
        workers.supervise(config, with_duplicates([config.bind_socket()]), settings, reread)


def worker_application() -> ASGIApp:
    """uvicorn calls this in each worker process, if there are several."""
    workers.exit_with_parent()
    settings = workers.settings_from_parent()
    configure_process(settings)
    return _application(Service(settings), workers.settings_from_parent)


def with_duplicates(sockets: list[socket.socket]) -> list[socket.socket]:
    """Return the listening sockets, each with copies, so that a worker accepts several connections at a time.

    uvloop accepts only one connection from each socket in an iteration of the event loop, and on a busy worker an
    iteration takes long. Without the copies, new clients and health probes can queue for over a minute.
    """
    return sockets + [original.dup() for original in sockets for _ in range(_ACCEPTS_PER_ITERATION - 1)]


def _bind(host: str, port: int) -> list[socket.socket]:
    """Listen on every address that the host's name has, such as both 127.0.0.1 and ::1 for localhost."""
    sockets, found = [], socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    for family, address in dict.fromkeys((family, address) for family, _, _, _, address in found):
        try:
            sockets.append(socket.create_server(address, family=family))
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):  # These mean that IPv6 is turned off.
                raise _cannot_listen(host, port, error) from error
    return sockets


def _application(service: Service, reread: ReadSettings) -> ASGIApp:
    app = build_app(service, on_startup=partial(_handle_signals, service, reread))
    # While a thread renders a prompt, the event loop waits this long for the GIL after each system call.
    sys.setswitchinterval(0.001)
    gc.freeze()  # Otherwise a full collection walks every imported module, and all streams pause for it.
    return app


def _handle_signals(service: Service, reread: ReadSettings) -> None:
    """Call this at the application's startup, when uvicorn has installed its own handlers."""
    if threading.current_thread() is threading.main_thread():
        _drain_on_signals(service)
        if hasattr(signal, "SIGHUP"):
            _on_signal(signal.SIGHUP, lambda: service.reload(reread))


def _drain_on_signals(service: Service) -> None:
    """Pass a stop signal on to uvicorn only after draining, since uvicorn stops listening and cuts open streams."""
    stop_uvicorn = signal.getsignal(signal.SIGTERM)

    async def drain(number: int) -> None:
        if service.draining:
            if number == signal.SIGINT:  # A second Ctrl-C ends the open streams without waiting.
                await service.close()
            return
        await service.drain()
        if callable(stop_uvicorn):
            stop_uvicorn(signal.SIGTERM, None)

    for number in (signal.SIGTERM, signal.SIGINT):
        _on_signal(number, partial(drain, number))


def _on_signal(number: int, handler: Callable[[], Coroutine[Any, Any, None]]) -> None:
    loop = asyncio.get_running_loop()
    signal.signal(number, lambda *_: asyncio.run_coroutine_threadsafe(handler(), loop))


def _log_start(service: Service) -> None:
    """Log what a user needs to set up a client. Each model is logged again once its backend has answered."""
    settings = service.settings
    log.info("toolcall-proxy %s is listening on %s", __version__, _url(settings.host, settings.port))
    log.info("the store is %s; API keys: %s", _without_login(settings.store), service.keys)
    for backend in service.models.backends:
        names = backend.settings.name or ", ".join(backend.settings.backend_model)
        log.info("serving %s from %s", names or "the models", backend.http.address)
    url = _url(_REACHED_AT.get(settings.host, settings.host), settings.port)
    log.info("base URL for OpenAI clients: %s/v1 (for coding agents: %s/agent/v1)", url, url)
    log.info("base URL for Anthropic clients: %s (for coding agents: %s/agent)", url, url)


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _without_login(store: str) -> str:
    """The `store` setting without any user name, password or query, so that it can be logged."""
    if "://" not in store:
        return store
    url = urlsplit(store)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _check_system(worker_count: int) -> None:
    """Linux is the supported system. Others get a warning, or an error for what cannot work there."""
    if worker_count > 1 and find_spec("fcntl") is None:
        raise SetupError("several workers need a Unix system; set --workers 1, or run the proxy in WSL or a container")
    if (system := platform.system()) != "Linux":
        log.warning("toolcall-proxy is tested only on Linux, and this system is %s", system)


def _check_address(settings: Settings) -> None:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise _cannot_listen(settings.host, settings.port, error) from error


def _cannot_listen(host: str, port: int, error: OSError) -> SetupError:
    return SetupError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port")


def _raise_open_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
