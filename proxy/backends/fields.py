"""What becomes of the request fields that no API defines: they reach the engine, are refused, or are ignored."""

import logging

from proxy.backends.base import Backend
from proxy.core.errors import RequestError
from proxy.core.wire import Json

log = logging.getLogger(__name__)

_CONSTRAINTS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "regex", "ebnf", "grammar", "custom_logit_processor"),
)
# Ignoring one of these would give a wrong result.
_REFUSED = {
    **dict.fromkeys(_CONSTRAINTS, "the proxy writes the constraint itself; give a JSON schema as the answer's format"),
    **dict.fromkeys(("lora", "adapter_id"), "this backend takes no adapter in that way"),
    **dict.fromkeys(
        ("return_token_ids", "return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
        "ask for token ids with return_token_ids on /v1/chat/completions",
    ),
    "input_ids": "the proxy renders the prompt itself",
}
_MAX_LOGGED_NAMES = 200
_logged_names: set[str] = set()


def engine_options(backend: Backend, fields: Json) -> Json:
    """Pick the fields that the backend knows. The name of any that is ignored is logged once."""
    options = {}
    for name, value in fields.items():
        if backend.knows(name):
            options[name] = value
        elif name in _REFUSED:
            if value or value == {}:
                raise RequestError(f"{name}: {_REFUSED[name]}", code="unsupported_parameter", param=name)
        elif name[:64] not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
            _logged_names.add(name[:64])
            log.warning("ignoring the unknown request field %r", name[:64])
    return options
