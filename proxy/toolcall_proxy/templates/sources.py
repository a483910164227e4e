"""Loads a chat template and its special tokens from a file, a model folder, the Hugging Face Hub or a backend."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from toolcall_proxy.core.chat import Sampling
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.core.files import convert, read_text
from toolcall_proxy.templates import gguf_header

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SETS_EOS = re.compile(r"\bset\s+eos_token\b")
# These are the keys of a generation_config.json that every engine accepts.
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FILE_SUFFIXES = (".json", ".jinja", ".j2", ".jinja2", ".gguf")
_CONFIG = "tokenizer_config.json"  # This file is fetched first.

# Takes the name of one of a model's files, and returns its local path, or None if the model has no such file.
Fetch = Callable[[str], Path | None]


class HubOutage(SetupError):
    """The Hub is failing, or failed after serving some of the model's files, so a later attempt may succeed."""


class TemplateSource(Struct, frozen=True):
    """A template's text and its tokenizer's tokens. A backend may report the tokens with no text."""

    origin: str
    text: str = ""
    tool_text: str = ""  # An optional second template, for requests with tools.
    tokens: dict[str, str] = {}  # The named tokens, such as `bos_token`, which the template gets as variables.
    special: frozenset[str] = frozenset()

    @property
    def lacks_eos(self) -> bool:
        """Whether the template uses `eos_token` although its text is unknown, so that past turns would not end."""
        return "eos_token" not in self.tokens and "eos_token" in self.text and not _SETS_EOS.search(self.text)

    def completed_by(self, other: "TemplateSource | None") -> "TemplateSource":
        """Return this source with the tokens of `other` added. This source's own tokens take precedence."""
        if not other:
            return self
        return TemplateSource(
            self.origin, self.text, self.tool_text, other.tokens | self.tokens, self.special | other.special
        )


def load(location: str, revision: str | None = None) -> TemplateSource:
    """Load the template at `location`: a Hub id, a model folder, a tokenizer_config.json, a GGUF or Jinja file."""
    path = Path(location).expanduser()
    if fetch := _model_files(location, revision):
        source = _from_files(location, fetch)
        if source == TemplateSource(location) and not path.is_dir():
            raise SetupError(
                f"{location}: no such file, and no such model on the Hugging Face Hub or in its local cache"
            )
    elif gguf_header.is_gguf(path):
        source = from_gguf(path)
    elif path.suffix.lower() == ".json":
        source = from_config(location, _read_json(path))
        if not source.text and (path.parent / "chat_template.jinja").is_file():
            source = load(str(path.parent))
    else:
        source = TemplateSource(location, _read_template(path))
    if not re.search(r"\{[{%]", source.text):
        remedy = "name a .jinja file, or serve with --chat-template backend"
        raise SetupError(f"{location}: holds no Jinja chat template; {remedy}")
    return source


def sampling_defaults(location: str, revision: str | None = None) -> dict[str, Any] | None:
    """Read the generation_config.json of a model folder or a Hub id. Return None if there is no such file."""
    fetch = _model_files(location, revision)
    if not fetch or not (file := fetch("generation_config.json")):
        return None
    return convert(
        {key: value for key, value in _read_json(file).items() if key in _SAMPLING}, Sampling, file
    ).options()


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


def from_config(origin: str, config: dict[str, Any]) -> TemplateSource:
    """Build a source from the keys of a tokenizer_config.json."""
    templates = config.get("chat_template") or ""
    if isinstance(templates, list):
        templates = {entry.get("name"): entry.get("template") for entry in templates if isinstance(entry, dict)}
    if not isinstance(templates, dict):
        templates = {"default": templates}
    tool_text = str(templates.get("tool_use") or "")
    extra = (config.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens"))
    named = {name: token for table in extra if isinstance(table, dict) for name, token in table.items()}
    named |= {name: token for name, token in config.items() if name.endswith("_token") and token}
    tokens = {name: text for name, token in named.items() if (text := _token_text(token))}
    added = [*_values(config.get("added_tokens_decoder")), *_values(config.get("added_tokens"))]
    special: list[object] = [token for token in added if isinstance(token, dict) and token.get("special")]
    special += _values(config.get("additional_special_tokens")) + _values(config.get("extra_special_tokens"))
    # vLLM lists added tokens without saying which are special.
    special += [token for token in added if isinstance(token, str) and re.fullmatch("<[|｜].*[|｜]>", token)]
    text = str(templates.get("default") or tool_text)
    return TemplateSource(origin, text, tool_text, tokens, frozenset(filter(None, map(_token_text, special))))


def from_gguf(path: Path) -> TemplateSource:
    """Read a GGUF file's header. The source has no text if the file has no template."""
    try:
        return from_config(str(path), gguf_header.tokenizer_config(path))
    except (OSError, ValueError) as error:
        raise SetupError(f"{path}: the GGUF header cannot be read, and may be cut off or damaged: {error}") from error


def _model_files(location: str, revision: str | None) -> Fetch | None:
    """Return a function that fetches the model's files, or None if `location` names a single file."""
    path = Path(location).expanduser()
    if path.is_dir():
        return lambda name: path / name if (path / name).is_file() else None
    if is_hub_id(location) and not path.exists() and path.suffix.lower() not in _FILE_SUFFIXES:
        return partial(_from_hub, location, revision)
    return None


def _from_hub(model: str, revision: str | None, name: str) -> Path | None:
    """Download one file. Return None only if the model has no such file, and raise if the download fails."""
    # The import is late because it costs start-up time and memory, which a local template does not need.
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # The Hub's client raises this for every failure on a file that is not cached, including a mirror's plain 404.
        cause = error.__cause__ or error
        known_absent = try_to_load_from_cache(model, name, revision=revision) is not None
        if known_absent or _status_of(cause) == 404 or is_offline_mode():
            return None
        raise _hub_error(model, name, cause) from error
    except Exception as error:  # The Hub's client does not wrap the errors of its HTTP library.
        raise _hub_error(model, name, error) from error


def _hub_error(model: str, name: str, cause: BaseException) -> SetupError:
    status, summary = _status_of(cause), str(cause).strip().partition("\n")[0]
    # Until the Hub has served a file, the name may as well be a mistyped path.
    not_a_path = "no such file or folder, and " if name == _CONFIG else ""
    problem = f"{model}: {not_a_path}{name} could not be fetched from the Hugging Face Hub: {summary}"
    if status in (401, 403, 404):
        message = f"{problem}; check the path or id, and set HF_TOKEN for a gated or private model"
    else:
        message = f"{problem}; try again, name a local folder, or set HF_HUB_OFFLINE=1 to use only cached files"
    return HubOutage(message) if status == 429 or status >= 500 or name != _CONFIG else SetupError(message)


def _status_of(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _from_files(origin: str, fetch: Fetch) -> TemplateSource:
    file = fetch(_CONFIG)
    config = _read_json(file) if file else {}
    if file := fetch("chat_template.jinja"):
        tool_file = fetch("additional_chat_templates/tool_use.jinja")
        config["chat_template"] = {"default": _read_template(file), "tool_use": tool_file and _read_template(tool_file)}
    elif not config.get("chat_template") and (file := fetch("chat_template.json")):
        config |= _read_json(file)
    if config and "added_tokens_decoder" not in config:  # In this case transformers reads these two files as well.
        if file := fetch("special_tokens_map.json"):
            config |= _read_json(file)
        if file := fetch("tokenizer.json"):
            config["added_tokens"] = _read_json(file).get("added_tokens")
    return from_config(origin, config)


def _read_template(path: Path) -> str:
    """Read a template file. Blank lines after the last tag are dropped, or they would end up in every prompt."""
    text = read_text(path)
    return text.rstrip() if text.rstrip().endswith(("%}", "}}", "#}")) else text


def _read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except ValueError as error:
        raise SetupError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{path}: expected a JSON object")
    return config


def _values(tokens: object) -> list[Any]:
    return list(tokens.values()) if isinstance(tokens, dict) else tokens if isinstance(tokens, list) else []


def _token_text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
