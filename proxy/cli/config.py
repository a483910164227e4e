"""Settings from flags, the environment and a YAML file, which override one another in that order."""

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

from proxy.core.chat import Sampling
from proxy.core.errors import SetupError, suggest
from proxy.core.files import check_version, convert
from proxy.settings import ModelSettings, Settings

PREFIX = "TOOLCALL_PROXY_"
MODEL_OPTIONS = ModelSettings.__struct_fields__
_KEYS = ("api_key", "backend_api_key")
_MERGED = ("sampling", "chat_template_kwargs")  # a model's entry adds to these, and replaces any other setting

Values = dict[str, Any]


class Option(NamedTuple):
    name: str
    type: inspect.Type
    default: Any
    help: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def repeats(self) -> bool:
        return isinstance(self.type, inspect.VarTupleType)


def _options() -> Iterator[Option]:
    described = inspect.type_info(Settings)
    assert isinstance(described, inspect.StructType)
    for field in described.fields:
        if isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema:
            yield Option(field.name, field.type.type, field.default, field.type.extra_json_schema["description"])


OPTIONS = {option.name: option for option in _options()}


def add_flags(parser: argparse.ArgumentParser, names: tuple[str, ...]) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file with the same settings, and several models")
    for option in (OPTIONS[name] for name in names):
        if isinstance(option.type, inspect.BoolType):
            parser.add_argument(option.flag, action=argparse.BooleanOptionalAction, help=option.help)
            continue
        words = "|".join(map(str, option.type.values)) if isinstance(option.type, inspect.LiteralType) else None
        note = (
            "; may be repeated"
            if option.repeats
            else f" (default: {option.default})"
            if isinstance(option.default, str | int | float)
            else ""
        )
        parser.add_argument(
            option.flag,
            action="append" if option.repeats else "store",
            metavar=words or option.name.rpartition("_")[2].upper(),
            help=option.help + note,
        )


def load(flags: Mapping[str, Any], *, needs_backend: bool = True) -> Settings:
    """The settings, with at least one entry in `models`."""
    file = flags.get("config") or os.environ.get(PREFIX + "CONFIG")
    values = _from_file(Path(file)) if file else {}
    for option in OPTIONS.values():
        variable = PREFIX + option.name.upper()
        text = os.environ.get(variable, "").strip()
        if flags.get(option.name) is not None:
            values[option.name] = _from_text(option, flags[option.name], option.flag)
        elif text and not (option.name == "port" and "://" in text):  # Kubernetes sets that for a Service of our name
            values[option.name] = _from_text(option, re.split(r"\s*,\s*", text) if option.repeats else text, variable)
    shared = {name: value for name, value in values.items() if name in MODEL_OPTIONS}
    entries = values.pop("models", None) or [{}]
    if len(entries) > 1:
        shared = {name: value for name, value in shared.items() if name not in ("served_model_name", "aliases")}
    merged = [
        shared | entry | {name: shared.get(name, {}) | entry.get(name, {}) for name in _MERGED} for entry in entries
    ]
    settings = convert(values | {"models": merged}, Settings, "settings")
    _check(settings, needs_backend)
    return settings


def _from_text(option: Option, value: Any, source: str) -> Any:
    if option.name in _MERGED:
        try:
            value = json.loads(value)
        except ValueError as error:
            raise SetupError(f"{source}: not a JSON object: {error}") from error
    elif option.name == "interventions":
        value = _split_names(value)
    _check_values({option.name: value}, source)
    return value


def _from_file(file: Path) -> Values:
    try:
        values = yaml.load(file.read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"{file}: {error.strerror}; check --config") from error
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        mark = error.problem_mark
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise SetupError(f"{file}: line {mark.line + 1 if mark else '?'}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise SetupError(f"{file}: not readable as text; save it as UTF-8") from error
    values = _normalised({} if values is None else values, file)
    if not isinstance(values, dict):
        raise SetupError(f"{file}: expected lines of `setting: value`")
    check_version(values, file)
    if isinstance(values.get("models"), list):
        values["models"] = [_normalised(entry, file) for entry in values["models"]]
    _check_values(values, file)
    return values


def _normalised(table: Any, file: Path) -> Any:
    """Keys may be spelled as flags are; an empty value is unset; one item needs no list; paths start at the file."""
    if not isinstance(table, dict):
        return table
    values = {str(key).replace("-", "_"): value for key, value in table.items() if value is not None}
    if len(values) < sum(value is not None for value in table.values()):
        raise SetupError(f"{file}: a setting is given twice, once with dashes and once with underscores")
    for name, value in values.items():
        option = OPTIONS.get(name)
        items = value if option and option.repeats and isinstance(value, list) else [value]
        if name in _KEYS or (name == "store" and str(value).startswith("${")):  # a URL may hold a password
            items = [_expanded(item, name, file) for item in items]
        elif name == "interventions":
            items = _split_names(items)
        elif name in ("chat_template", "format_file", "capture_dir"):
            items = [_beside(file, item, always=name != "chat_template") for item in items]
        elif name in ("thinking", "vision", "store") and isinstance(value, bool):  # YAML reads a bare on or off so
            items = ["off" if not value else "memory" if name == "store" else "on"]
        elif name == "store" and value not in ("memory", "off") and "://" not in str(value):
            items = [_beside(file, value, always=True)]
        values[name] = items if option and option.repeats else items[0]
    return values


def _split_names(items: list[Any]) -> list[str]:
    return [name.strip() for item in items for name in str(item).split(",")]


def _expanded(key: Any, name: str, file: Path) -> Any:
    if not isinstance(key, str) or not (reference := re.fullmatch(r"\$\{(\w+)\}", key)):
        return key
    if not os.environ.get(reference[1], "").strip():
        raise SetupError(f"{file}: {name}: the environment variable {reference[1]} is not set")
    return os.environ[reference[1]].strip()


def _beside(file: Path, place: Any, *, always: bool) -> Any:
    if not isinstance(place, str):
        return place
    path = file.parent / Path(place).expanduser()
    return str(path) if always or (place != "backend" and path.exists()) else place


def _check_values(values: Values, source: object) -> None:
    convert(values, Settings, source)
    for table in (values, *values.get("models", ())):
        if "none" in (names := set(table.get("interventions", ()))) and len(names) > 1:
            raise SetupError(f"{source}: interventions: give either none or names, not both")
        for key in table.get("sampling") or {}:
            if key not in Sampling.__struct_fields__:
                raise SetupError(
                    f"{source}: sampling: unknown key {key!r}{suggest(str(key), Sampling.__struct_fields__)}"
                )


def _check(settings: Settings, needs_backend: bool) -> None:
    names: list[str] = []
    for index, model in enumerate(settings.models):
        place = f"models[{index}]: " if len(settings.models) > 1 else ""
        if not model.backend_url and needs_backend:
            raise SetupError(f"{place}no backend is set; give --backend-url, such as http://127.0.0.1:8000")
        if model.backend_url and not _is_url(model.backend_url):
            raise SetupError(f"{place}backend_url: expected an address such as http://127.0.0.1:8000")
        if model.backend_api_key and not re.fullmatch("[ -~]+", model.backend_api_key):
            raise SetupError(f"{place}backend_api_key: holds a character that an HTTP header cannot")
        if model.backend_api_key and urlsplit(model.backend_url or "").username is not None:
            raise SetupError(f"{place}backend_url holds a login, so backend_api_key cannot be sent too; drop one")
        if place and not (model.served_model_name or model.backend_model):
            raise SetupError(f"{place}with several models, each needs a served_model_name")
        names += model.served_model_name or model.backend_model or "", *model.aliases
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"two models are named {repeated[0]!r}; change a served_model_name or an alias")


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and not re.search(r"\s", text)
    except ValueError:
        return False


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would let silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
