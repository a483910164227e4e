"""Checks that keep a mistake in the settings from leaving the proxy open."""

import ipaddress
import re
import socket

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.settings import Settings

# $NAME, ${NAME:-default}, Kubernetes' $(NAME), and Windows' %NAME%.
_REFERENCE = re.compile(r"^\$[A-Za-z_]\w*$|\$[{(]|^%\w+%$")


def clean_key(key: str, place: str) -> str:
    """The key without the whitespace round it. No error shows the key."""
    key = key.strip()
    if not key:
        raise SetupError(f"{place}: the key is empty; give a key, or remove the setting")
    if _REFERENCE.search(key):
        raise SetupError(
            f"{place}: the key is a reference to a variable that was not expanded; "
            "in a config file, write ${NAME} with nothing else"
        )
    if key[0] == key[-1] and key[0] in "'\"":
        raise SetupError(f"{place}: the quotes round the key would be part of it; remove them")
    if not key.isprintable():
        raise SetupError(f"{place}: the key holds a line break or an invisible character")
    return key


def check_host(settings: Settings) -> None:
    if not (settings.api_key or settings.allow_anonymous or _is_loopback(settings.host)):
        raise SetupError(
            f"with no key, anyone who can reach {settings.host or 'this machine'} could use the proxy; "
            "set --api-key or TOOLCALL_PROXY_API_KEY, or give --allow-anonymous"
        )


def _is_loopback(host: str) -> bool:
    if not host:  # An empty host means every address.
        return False
    try:
        addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"host: cannot find the address of {host!r}; change --host") from error
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)
