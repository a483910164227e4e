"""Finding environment variables that look like our settings and are not."""

import os
import re
from collections.abc import Collection
from difflib import get_close_matches

from toolcall_proxy.core.errors import SetupError

PREFIX = "TOOLCALL_PROXY_"

_ANY_SPELLING_OF_PREFIX = re.compile(r"TOOL[_-]?CALL[_-]?PROXY[_-]*")
_FROM_KUBERNETES = re.compile(
    r".*_(SERVICE_(HOST|PORT(_\w+)?)=.*|PORT_\d+_(TCP|UDP|SCTP)\w*=.*|PORT=(tcp|udp|sctp)://.*)"
)
_NAMES_A_KEY = re.compile(r"KEYS?(_|$)|(TOKEN|SECRET|PASSWORD)$")
_AGENTS_KEY = PREFIX + "KEY"  # `connect` has users export this for their agents.


def read(setting: str) -> str | None:
    name = PREFIX + setting.upper()
    return None if name not in os.environ or _is_from_kubernetes(name) else os.environ[name].strip()


def unknown(settings: Collection[str], referenced: Collection[str], *, has_key: bool) -> list[str]:
    """The variables with our prefix that nothing reads. One that is probably a misspelt setting is an error.

    `referenced` are the variables that the config file names.
    """
    known, found = [setting.upper() for setting in settings], []
    expected = {*(PREFIX + one for one in known), *referenced, *([_AGENTS_KEY] if has_key else [])}
    for name in sorted(os.environ.keys() - expected):
        if not (prefix := _ANY_SPELLING_OF_PREFIX.match(name.upper())) or _is_from_kubernetes(name):
            continue
        word = name.upper()[prefix.end() :]
        meant = get_close_matches(word, known, 1, 0.8) or [one for one in known if sorted(one) == sorted(word)]
        if not meant and not has_key and _NAMES_A_KEY.search(word):
            meant = ["API_KEY"]
        if meant:
            raise SetupError(f"{name} is not a setting; did you mean {PREFIX}{meant[0]}? Rename it or unset it")
        found.append(name)
    return found


def _is_from_kubernetes(name: str) -> bool:
    """Kubernetes makes such variables for each Service, and a Service's name may begin as ours does."""
    return bool(_FROM_KUBERNETES.fullmatch(f"{name}={os.environ[name]}"))
