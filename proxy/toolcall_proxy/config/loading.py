"""Settings from flags, the environment and a YAML file, where a flag beats a variable, which beats the file.

The ASGI application has keyword arguments in place of flags.
"""

import argparse
import json
import os
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import yaml
from msgspec import inspect

from toolcall_proxy.config import safety
from toolcall_proxy.core.chat import Sampling
from toolcall_proxy.core.errors import SetupError, suggest
from toolcall_proxy.core.files import check_version, convert
from toolcall_proxy.settings import PASSED_ROUTES, ModelSettings, Settings

PREFIX = safety.PREFIX
MODEL_OPTIONS = ModelSettings.__struct_fields__
# A model's entry in the file is merged into these settings. It replaces every other setting.
_MERGED = ("sampling", "chat_template_kwargs", "backend_extra_body")
_MAY_BE_SECRET = ("api_key", "backend_api_key", "backend_url", "store")  # In a file, these may be ${NAME}.
_WITH_COMMAS = ("interventions", "pass_routes")  # These take comma-separated lists in flags and files too.
_REFERENCE = re.compile(r"\$\{(\w+)\}")
_OFF = ("off", "none", "false", "no", "null", "disabled", "0")
# The headings in --help. Each applies from the named setting on, in the order of the fields of Settings.
_HEADINGS = {
    "backend_url": "backend",
    "chat_template": "template and format",
    "tool_call_delivery": "generation",
    "served_model_name": "model names and request defaults",
    "host": "server and access",
    "format_file": "template and format",
    "keep_alive_interval": "limits and timeouts",
    "store": "store",
    "log_format": "logs and captures",
    "max_body_bytes": "limits and timeouts",
}
_ROUTE = re.compile(r"/(chat/completions|completions?|responses|messages|v1/models|api/(chat|generate))/*$")

Values = dict[str, Any]


class Option(NamedTuple):
    """A setting that is also a flag and an environment variable."""

    name: str
    type: inspect.Type
    default: Any
    help: str
    heading: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def repeats(self) -> bool:
        return isinstance(self.type, inspect.VarTupleType)


def _options() -> Iterator[Option]:
    """Yield every field of Settings that has a description."""
    described = inspect.type_info(Settings)
    assert isinstance(described, inspect.StructType)
    heading = ""
    for field in described.fields:
        heading = _HEADINGS.get(field.name, heading)
        if isinstance(field.type, inspect.Metadata) and (about := field.type.extra_json_schema):
            yield Option(field.name, field.type.type, field.default, about["description"], heading)


OPTIONS = {option.name: option for option in _options()}


def add_flags(parser: argparse.ArgumentParser, names: tuple[str, ...]) -> None:
    """Add --config, and a flag for each of the named settings."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file with the same settings, and several models")
    groups = {heading: parser.add_argument_group(heading) for heading in dict.fromkeys(_HEADINGS.values())}
    for option in (OPTIONS[name] for name in names):
        group = groups[option.heading]
        if isinstance(option.type, inspect.BoolType):
            group.add_argument(option.flag, action=argparse.BooleanOptionalAction, help=option.help)
            continue
        words = "|".join(map(str, option.type.values)) if isinstance(option.type, inspect.LiteralType) else None
        default = f" (default: {option.default})" if isinstance(option.default, str | int | float) else ""
        group.add_argument(
            option.flag,
            action="append" if option.repeats else "store",
            metavar=words or option.name.rpartition("_")[2].upper(),
            help=option.help + ("; may be repeated" if option.repeats else default),
        )


def load(flags: Mapping[str, Any], *, needs_backend: bool = True) -> Settings:
    """Load the settings. The result has at least one entry in `models`."""
    settings, _ = _read(_config_file(flags), _from_flags(flags))
    _check_models(settings, needs_backend)
    return settings


def load_to_serve(flags: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Like `load`, but refuse settings that may leave the server open. Also return the unknown variables."""
    settings, unknown = _load_strictly(_config_file(flags), _from_flags(flags))
    safety.check_host(settings)
    return settings, unknown


def load_for_host(keywords: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Like `load_to_serve`, for an application whose host chooses the address. The keywords are a config file's."""
    document = _as_yaml_values({name: value for name, value in keywords.items() if name != "config"})
    return _load_strictly(_config_file(keywords), _from_document(document, "create_app", Path()), str(document))


def _load_strictly(file: Path | None, given: Values, given_text: str = "") -> tuple[Settings, list[str]]:
    """Load the settings and list the unknown variables. A variable that `given_text` names as ${NAME} is known."""
    settings, document = _read(file, given)
    referenced = _REFERENCE.findall(f"{document} {given_text}")
    unknown = safety.unknown_variables([*OPTIONS, "config"], referenced, has_key=bool(settings.api_key))
    # This check comes second, since a misspelt variable is the more helpful explanation of a missing backend.
    _check_models(settings, needs_backend=True)
    return settings, unknown


def _config_file(flags: Mapping[str, Any]) -> Path | None:
    if flags.get("config") == "":
        raise SetupError("--config: the file's name is empty")
    name = flags.get("config") or safety.read_variable("config")
    return Path(name) if name else None


def _read(file: Path | None, given: Values) -> tuple[Settings, Values]:
    """Override the file with the environment, and both with the `given` values. Also return the file as written."""
    document = _read_yaml(file) if file else {}
    values = _from_document(document, file, file.parent) if file else {}
    for name, option in OPTIONS.items():
        text = None if name in given else safety.read_variable(name)
        if text or (text == "" and name == "api_key"):  # Any other empty variable counts as unset.
            values[name] = _from_text(option, _split(text) if option.repeats else text, PREFIX + name.upper())
    return _with_models(values | given), document


def _with_models(values: Values) -> Settings:
    """Build each model's settings from its own entry and the shared values."""
    shared = {name: value for name, value in values.items() if name in MODEL_OPTIONS}
    entries = values.pop("models", None) or [{}]
    if len(entries) > 1:
        shared = {name: value for name, value in shared.items() if name not in ("served_model_name", "aliases")}
    merged = [
        shared | entry | {name: shared.get(name, {}) | entry.get(name, {}) for name in _MERGED} for entry in entries
    ]
    return convert(values | {"models": merged}, Settings, "settings")


def _split(text: str) -> list[str]:
    return re.split(r"\s*[,\n]\s*", text)


def _from_flags(flags: Mapping[str, Any]) -> Values:
    given = (option for name, option in OPTIONS.items() if flags.get(name) is not None)
    return {option.name: _from_text(option, flags[option.name], option.flag) for option in given}


def _from_text(option: Option, value: Any, source: str) -> Any:
    """Read and check the value of a flag or an environment variable."""
    if option.name in _MERGED:
        try:
            value = json.loads(value)
        except ValueError as error:
            raise SetupError(f"{source}: not a JSON object: {error}") from error
    value = _normalise(option, value, source, Path())
    _check_values({option.name: value}, source)
    return value


def _normalise(option: Option, value: Any, place: str, folder: Path) -> Any:
    """Bring a value from any source into its standard form. A relative path is resolved against `folder`."""
    match option.name, value:
        case _, list() | tuple() if option.repeats:
            if option.name in _WITH_COMMAS:
                value = [part for item in value for part in _split(str(item))]
            return [_normalise(option, item, place, folder) for item in value]
        case "api_key", str() if "," in value:
            raise SetupError(f"{place}: a key cannot hold a comma; for several keys, repeat the flag or write a list")
        case "api_key" | "backend_api_key", str():
            return safety.clean_key(value, place)
        case "pass_routes", str():
            return _passed_route(value.strip(), place)
        case "store", str() | bool():
            return _store(str(value).strip(), place, folder)
        case "capture_dir", _ if str(value).strip().lower() in ("", *_OFF):
            return None
        case "capture_dir" | "format_file", str():
            return str(folder / os.path.expanduser(value))
        case "chat_template", str() if value not in ("", "backend"):  # It may be a Hugging Face id.
            return str(path) if os.path.exists(path := folder / os.path.expanduser(value)) else value
        case "thinking" | "vision", bool():  # YAML reads a bare on or off as a boolean.
            return "on" if value else "off"
    return value


def _passed_route(text: str, place: str) -> str:
    if text.lower() in ("", *_OFF):
        return "none"
    if text.lower() not in (known := (*PASSED_ROUTES, "all")):
        hint = suggest(text, known) or f"; choose from {', '.join(known)}"
        raise SetupError(f"{place}: {text!r} cannot be passed on{hint}")
    return text.lower()


def _store(text: str, place: str, folder: Path) -> str:
    """Normalise the setting `store`. Only a clear path creates a file, since the file will hold users' text."""
    scheme, is_url, rest = text.partition("://")
    path = folder / os.path.expanduser(text)
    if text.lower() in _OFF:
        return "off"
    if text.lower() in ("memory", ":memory:", "on", "true"):
        return "memory"
    if is_url and scheme.lower() in ("redis", "rediss"):
        return f"{scheme.lower()}://{rest}"
    looks_like_a_path = re.search(r"[./\\]\w", text) and not re.match(r"[^/\\]{2,}:|[$'\"]", text)
    if not is_url and (looks_like_a_path or os.path.isfile(path)):
        return str(path.absolute())
    raise SetupError(f"{place}: expected memory, off, a file's path such as ./store.db, or a redis:// or rediss:// URL")


def _read_yaml(file: Path) -> Values:
    try:
        document = yaml.load(content := file.read_bytes(), _UniqueKeyLoader)
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}; check --config") from error
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        mark = error.problem_mark
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        hint += "; the file holds a no-break space, which YAML reads as text" if "\xa0".encode() in content else ""
        raise SetupError(f"{file}: line {mark.line + 1 if mark else '?'}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise SetupError(f"{file}: not readable as text; save it as UTF-8") from error
    if not isinstance(document, dict | None):
        raise SetupError(f"{file}: expected lines of `setting: value`")
    return document or {}


def _as_yaml_values(value: Any) -> Any:
    """Turn Python's paths, tuples and mappings into the strings, lists and dicts that a YAML file would give."""
    match value:
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple():
            return [_as_yaml_values(item) for item in value]
        case Mapping():
            return {key: _as_yaml_values(item) for key, item in value.items()}
    return value


def _from_document(document: Values, source: object, folder: Path) -> Values:
    """Read a config file's content, or keyword arguments. Errors name `source`. Relative paths start at `folder`."""
    values = _from_table(document, source, folder)
    check_version(values, source)
    if isinstance(values.get("models"), list):
        values["models"] = [
            _from_table(entry, source, folder) if isinstance(entry, dict) else entry for entry in values["models"]
        ]
    _check_values(values, source)
    return values


def _from_table(table: Values, source: object, folder: Path) -> Values:
    """Read one YAML mapping of settings.

    A name may be spelled with dashes, an empty value counts as unset, and a single item needs no list.
    """
    named = {str(key).replace("-", "_"): value for key, value in table.items()}
    if len(named) < len(table):
        raise SetupError(f"{source}: a setting is given twice, once with dashes and once with underscores")
    if "key_labels" in named:
        raise SetupError(f"{source}: key_labels is no setting; write api_key as lines of `label: key`")
    values: Values = {}
    for name, value in named.items():
        place = f"{source}: {name}"
        if name == "api_key" and value and isinstance(value, dict):
            values |= _labelled_keys(value, source, folder)
            continue
        if name == "api_key":  # An empty key is an error, whereas any other empty value counts as unset.
            value = value or ""
        if value is None and name in Settings.__struct_fields__:
            continue
        if option := OPTIONS.get(name):
            items = value if option.repeats and isinstance(value, list) else [value]
            expanded = [part for item in items for part in _expanded(option, item, place)]
            # A path is relative to the file, unless it came from an environment variable.
            base = folder if expanded == items else Path()
            value = _normalise(option, expanded if option.repeats else expanded[0], place, base)
        values[name] = value
    return values


def _labelled_keys(table: Values, source: object, folder: Path) -> Values:
    """Read `api_key` as a mapping from labels to keys. No error shows a label, since it may be a misplaced key."""
    labels: dict[str, str] = {}
    for label, keys in table.items():
        for key in _from_table({"api_key": keys}, source, folder)["api_key"]:
            if not isinstance(key, str) or isinstance(keys, dict):
                raise SetupError(f"{source}: api_key: expected `label: key`; put quotes round a key that is a number")
            if labels.setdefault(key, str(label)) != str(label):
                raise SetupError(f"{source}: api_key: one key has two labels")
    return {"api_key": list(labels), "key_labels": labels}


def _expanded(option: Option, item: Any, place: str) -> list[Any]:
    """Expand an item of the form ${NAME} from the environment. Any other item stays as it is."""
    if option.name not in _MAY_BE_SECRET or not (reference := _REFERENCE.fullmatch(str(item))):
        return [item]
    if not (text := os.environ.get(reference[1], "").strip()):
        raise SetupError(f"{place}: the environment variable {reference[1]} is not set")
    return _split(text) if option.repeats else [text]


def _check_values(values: Values, source: object) -> None:
    convert(values, Settings, source)
    for table in (values, *values.get("models", ())):
        for setting in _WITH_COMMAS:
            if "none" in (names := set(table.get(setting, ()))) and len(names) > 1:
                raise SetupError(f"{source}: {setting}: give either none or names, not both")
        for key in table.get("sampling") or {}:
            if key not in Sampling.__struct_fields__:
                raise SetupError(
                    f"{source}: sampling: unknown key {key!r}{suggest(str(key), Sampling.__struct_fields__)}"
                )


def _check_models(settings: Settings, needs_backend: bool) -> None:
    names: list[str] = []
    for index, model in enumerate(settings.models):
        place = f"models[{index}]: " if len(settings.models) > 1 else ""
        if not model.backend_url and needs_backend:
            raise SetupError(f"{place}no backend is set; give --backend-url, such as http://127.0.0.1:8000")
        if model.backend_url and not _is_url(model.backend_url):
            raise SetupError(f"{place}backend_url: expected an address such as http://127.0.0.1:8000")
        if route := _ROUTE.search(urlsplit(model.backend_url or "").path):
            raise SetupError(f"{place}backend_url: expected the server's base URL, so leave out the route {route[0]}")
        if model.backend_api_key and not model.backend_api_key.isascii():
            raise SetupError(f"{place}backend_api_key: holds a character that an HTTP header cannot")
        if model.backend_api_key and urlsplit(model.backend_url or "").username is not None:
            raise SetupError(f"{place}backend_url holds a login, so backend_api_key cannot be sent too; drop one")
        if place and not (model.served_model_name or model.backend_model):
            raise SetupError(f"{place}with several models, each needs a served_model_name")
        if len(model.backend_model) > 1 and (model.served_model_name or model.aliases):
            raise SetupError(f"{place}served_model_name and aliases name one model, but backend_model has several")
        names += [model.served_model_name] if model.served_model_name else model.backend_model
        names += model.aliases
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"two models are named {repeated[0]!r}; change a served_model_name or an alias")


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and not re.search(r"\s", text)
    except ValueError:
        return False


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would silently keep only the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
