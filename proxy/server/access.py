"""Who may call the proxy: clients with a key, or, where there is no key, local programs but not web pages."""

import hashlib
import hmac
import ipaddress
import logging
from collections.abc import Collection, Iterable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.core.errors import RequestError
from proxy.server.responses import ErrorResponse, dialect_of

log = logging.getLogger(__name__)


class ApiKeys:
    """Maps each key to its owner: the name under which its entries are stored, which does not reveal the key."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._owners = {
            key.encode(): hashlib.pbkdf2_hmac("sha256", key.encode(), b"toolcall-proxy", 10_000, 12).hex()
            for key in keys
        }

    async def owner(
        self,
        api_key: Annotated[str | None, Depends(APIKeyHeader(name="X-Api-Key", auto_error=False))],
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> str | None:
        """A FastAPI dependency. None if the key is missing or wrong. With no keys set, all callers are one owner."""
        if not self._owners:
            return ""
        offered = [one.encode("latin-1") for one in (api_key, bearer and bearer.credentials) if one]
        owners = [owner for one in offered for key, owner in self._owners.items() if hmac.compare_digest(one, key)]
        return owners[0] if owners else None


def authorized(owner: str | None) -> str:
    if owner is None:
        raise RequestError("The API key is missing or wrong", status=401, code="invalid_api_key")
    return owner


class RefuseWebPages:
    """Middleware for a proxy with no key, which any page in the user's browser could otherwise reach on loopback."""

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str]) -> None:
        self._app, self._allowed_origins = app, allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (problem := self._problem(Headers(scope=scope))):
            log.warning("refused a request that a web page could have sent: %s", problem)
            error = RequestError(problem, status=403, code="forbidden")
            await ErrorResponse(dialect_of(scope["path"]), error, body_unread=True)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if host and not _is_local(host):
            return f"The host name {host[:100]!r} is not local; start the proxy with --api-key or --allow-anonymous"
        if origin == "null":
            return "A page with the origin 'null' needs a key; start the proxy with --api-key or --allow-anonymous"
        scheme, _, site = origin.partition("://")
        if scheme in ("http", "https") and site != host and not {origin, "*"}.intersection(self._allowed_origins):
            return f"Pages from {origin[:100]!r} may not call this proxy; name the origin in --allowed-origins"
        return None


def _is_local(host: str) -> bool:
    """False for a name in the public DNS, whose owner could point it at loopback (DNS rebinding)."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name != "localhost" and not name.endswith((".localhost", ".internal")):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
