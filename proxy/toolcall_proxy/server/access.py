"""Who may call the proxy: clients with a key, or, where there is no key, local programs but not web pages."""

import hashlib
import hmac
import ipaddress
import logging
from collections.abc import Callable, Collection
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from fastapi import Depends
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.server.http_io import ErrorResponse, api_of
from toolcall_proxy.settings import Settings

log = logging.getLogger(__name__)


class Client(NamedTuple):
    """The holder of one API key. Neither field reveals the key."""

    owner: str  # the name under which the client's entries are stored
    label: str  # the name that the log shows


_ANONYMOUS = Client("", "")


class ApiKeys:
    """The keys that the proxy accepts, and the client that each key stands for."""

    def __init__(self, settings: Settings) -> None:
        self._clients: dict[bytes, Client] = {}
        self.update(settings)

    def update(self, settings: Settings) -> None:
        """Replace the keys. A key with no label is named by the start of its hash, which all replicas agree on."""
        clients = {}
        for key in settings.api_key:
            known = self._clients.get(secret := key.encode())
            owner = known.owner if known else hashlib.pbkdf2_hmac("sha256", secret, b"toolcall-proxy", 10_000, 12).hex()
            clients[secret] = Client(owner, settings.key_labels.get(key) or owner[:6])
        self._clients = clients

    def __str__(self) -> str:
        labels = [client.label for client in self._clients.values()]
        return f"{len(labels)} ({', '.join(labels)})" if labels else "0"

    async def client(
        self,
        api_key: Annotated[str | None, Depends(APIKeyHeader(name="X-Api-Key", auto_error=False))],
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> Client | None:
        """A FastAPI dependency that returns the caller, or None if the key is missing or wrong.

        If no keys are set, all callers count as the same anonymous client.
        """
        if not self._clients:
            return _ANONYMOUS
        offered = [value.encode("latin-1") for value in (api_key, bearer and bearer.credentials) if value]
        found = [
            client for value in offered for key, client in self._clients.items() if hmac.compare_digest(value, key)
        ]
        return found[0] if found else None


class BrowserRules:
    """Middleware that applies CORS and refuses web pages. It is rebuilt whenever the settings are reloaded."""

    def __init__(self, app: ASGIApp, settings: Callable[[], Settings]) -> None:
        self._app, self._settings = app, settings
        self._build(settings())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (settings := self._settings()) is not self._built_from:
            self._build(settings)
        await self._wrapped_app(scope, receive, send)

    def _build(self, settings: Settings) -> None:
        app = self._app
        origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]  # as browsers write them
        if origins:
            exposed = ["X-Request-Id", "Request-Id", "Retry-After"]
            app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)
        if not settings.api_key:
            app = _RefuseWebPages(app, origins, any_host=settings.allow_anonymous)
        self._wrapped_app, self._built_from = app, settings


class _RefuseWebPages:
    """Middleware for a proxy with no API key, which any page in the user's browser could otherwise call."""

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str], *, any_host: bool) -> None:
        self._app, self._allowed_origins, self._any_host = app, allowed_origins, any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (problem := self._problem(scope)):
            log.warning("refused a request that needs a key: %s", problem)
            error = RequestError(problem, status=403, code="forbidden")
            await ErrorResponse(api_of(scope["path"]), error, body_unread=True)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _problem(self, scope: Scope) -> str | None:
        """Why the request is refused, or None if it is allowed."""
        # The command would not even listen there, but a host application's server chooses its own address.
        if not self._any_host and _arrived_beyond_loopback(scope):
            return "With no key, only loopback is served; start the proxy with --api-key or --allow-anonymous"
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if host and not self._any_host and not _is_local(host):
            return f"The host name {host[:100]!r} is not local; start the proxy with --api-key or --allow-anonymous"
        if origin == "null":
            return "A page with the origin 'null' needs a key; start the proxy with --api-key"
        scheme, _, site = origin.partition("://")
        # After DNS rebinding a foreign page's origin equals the Host too. So a page counts as the proxy's own, as /docs
        # does, only under a local name.
        allowed = (site == host and _is_local(host)) or {origin, "*"}.intersection(self._allowed_origins)
        if scheme in ("http", "https") and not allowed:
            return f"Pages from {origin[:100]!r} may not call this proxy; name the origin in --allowed-origins"
        return None


def _arrived_beyond_loopback(scope: Scope) -> bool:
    """Whether the server's end of the connection is an IP address other than loopback. A Unix socket has none."""
    try:
        address = ipaddress.ip_address((scope.get("server") or [""])[0])
    except ValueError:
        return False
    return not (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(host: str) -> bool:
    """Whether the host is an IP address or a local name. The owner of a public name could point it at loopback."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name != "localhost" and not name.endswith((".localhost", ".internal")):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
