"""Checks at startup, which keep a mistake in the settings from leaving the proxy open.

They cover the API keys, the address to listen on, and misspelt environment variables.
"""

import ipaddress
import os
import re
import socket
from collections.abc import Collection
from difflib import get_close_matches

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.settings import Settings

PREFIX = "TOOLCALL_PROXY_"

_ANY_SPELLING_OF_PREFIX = re.compile(r"TOOL[_-]?CALL[_-]?PROXY[_-]*")
_FROM_KUBERNETES = re.compile(
    r".*_(SERVICE_(HOST|PORT(_\w+)?)=.*|PORT_\d+_(TCP|UDP|SCTP)\w*=.*|PORT=(tcp|udp|sctp)://.*)"
)
_NAMES_A_KEY = re.compile(r"KEYS?(_|$)|(TOKEN|SECRET|PASSWORD)$")
_AGENTS_KEY = PREFIX + "KEY"  # `connect` tells users to export this variable for their agents.
# An unexpanded variable: $NAME, ${NAME:-default}, Kubernetes' $(NAME), and Windows' %NAME%.
_REFERENCE = re.compile(r"^\$[A-Za-z_]\w*$|\$[{(]|^%\w+%$")


def clean_key(key: str, place: str) -> str:
    """Strip whitespace from a key, and refuse a key that is clearly a mistake. No error shows the key."""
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
    """Refuse to listen beyond loopback without a key, unless that is explicitly allowed."""
    if not (settings.api_key or settings.allow_anonymous or _is_loopback(settings.host)):
        raise SetupError(
            f"with no key, anyone who can reach {settings.host or 'this machine'} could use the proxy; "
            "set --api-key or TOOLCALL_PROXY_API_KEY, or give --allow-anonymous"
        )


def read_variable(setting: str) -> str | None:
    """Return the value of a setting's environment variable, unless it is unset or Kubernetes injected it."""
    name = PREFIX + setting.upper()
    return None if name not in os.environ or _is_from_kubernetes(name) else os.environ[name].strip()


def unknown_variables(settings: Collection[str], referenced: Collection[str], *, has_key: bool) -> list[str]:
    """Return the variables with the proxy's prefix that nothing reads. A probable misspelling raises SetupError.

    `referenced` are the variables that the config file names.
    """
    known, found = [setting.upper() for setting in settings], []
    expected = {*(PREFIX + setting for setting in known), *referenced, *([_AGENTS_KEY] if has_key else [])}
    for name in sorted(os.environ.keys() - expected):
        if not (prefix := _ANY_SPELLING_OF_PREFIX.match(name.upper())) or _is_from_kubernetes(name):
            continue
        word = name.upper()[prefix.end() :]
        anagrams = [setting for setting in known if sorted(setting) == sorted(word)]
        meant = get_close_matches(word, known, 1, 0.8) or anagrams
        if not meant and not has_key and _NAMES_A_KEY.search(word):
            meant = ["API_KEY"]
        if meant:
            raise SetupError(f"{name} is not a setting; did you mean {PREFIX}{meant[0]}? Rename it or unset it")
        found.append(name)
    return found


def _is_from_kubernetes(name: str) -> bool:
    """Kubernetes injects variables for each Service, whose name may begin with the proxy's prefix."""
    return bool(_FROM_KUBERNETES.fullmatch(f"{name}={os.environ[name]}"))


def _is_loopback(host: str) -> bool:
    if not host:  # An empty host means every address.
        return False
    try:
        addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"host: cannot find the address of {host!r}; change --host") from error
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)
