"""What SIGHUP may change, and the checks that new settings must pass before they replace the running ones."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from toolcall_proxy.captures import capture_file
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.models.served import ServedModels
from toolcall_proxy.settings import Settings

log = logging.getLogger(__name__)

ReadSettings = Callable[[], Settings]

_NEED_RESTART = ("host", "port", "workers", "store", "store_lifetime", "store_bytes")
_SHAPE_EVERY_MODEL = ("format_file", "connect_timeout", "backend_timeout")


def reread(read: ReadSettings, running: Settings) -> tuple[Settings, ServedModels | None] | None:
    """The new settings, with new models if theirs changed. After any mistake, which is logged, None. This blocks."""
    try:
        settings = read()
        if running.api_key and not settings.api_key:  # a file that is only half written looks like this
            raise SetupError("no API key would be left; serving without one needs a restart")
        for name in _NEED_RESTART:
            if getattr(settings, name) != getattr(running, name):
                log.warning("the new %s needs a restart, and is ignored until then", name)
        settings = replace(settings, **{name: getattr(running, name) for name in _NEED_RESTART})
        if settings.capture_dir:
            capture_file.prepare(settings.capture_dir)
        same_models = settings.models == running.models and may_keep_models(running, settings)
        return settings, None if same_models else ServedModels(settings)
    except SetupError as error:
        log.error("the settings were not reloaded, and stay as they were: %s", error)
    except Exception:
        log.exception("the settings were not reloaded, because of a bug in the proxy")
    return None


def may_keep_models(old: Settings, new: Settings) -> bool:
    """Whether a model whose own settings are unchanged can stay as it is."""
    return all(getattr(old, name) == getattr(new, name) for name in _SHAPE_EVERY_MODEL)
