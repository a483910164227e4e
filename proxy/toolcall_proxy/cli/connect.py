"""The command `connect`, which asks a running proxy about its model and prints a coding agent's configuration."""

import shlex
from argparse import Namespace

import httpx
import msgspec
from msgspec import Struct

from toolcall_proxy.agents.setups import AGENTS, Setup, Target
from toolcall_proxy.cli.terminal import print_json
from toolcall_proxy.core.errors import SetupError, suggest

_TIMEOUT_SECONDS = 10


class ServedCard(Struct):
    """An entry of the proxy's own /v1/models."""

    id: str
    input_modalities: list[str]
    context_window: int | None = None
    parent: str | None = None  # Set for a LoRA adapter.
    root: str | None = None  # Set for a further name of a model.


class ServedList(Struct):
    data: list[ServedCard]


def run(flags: Namespace) -> int:
    configure = AGENTS.get(flags.agent.lower().removesuffix("-code"))
    if not configure:
        raise SetupError(
            f"unknown agent {flags.agent!r}{suggest(flags.agent, AGENTS) or '.'} Known: {', '.join(AGENTS)}"
        )
    if flags.key and not (flags.key.isascii() and flags.key.isprintable()):
        raise SetupError("--key: only printable ASCII can be sent in a header")
    address = flags.url.rstrip("/").removesuffix("/v1").removesuffix("/agent")
    card = _choose(_cards(address, flags.key), flags.model)
    target = Target(f"{address}/agent", card.id, card.context_window, "image" in card.input_modalities, flags.key)
    setup = configure(target)
    if not target.context:
        setup.notes.append("The backend does not tell its context size, so the agent may compact too late.")
    if flags.json:
        info = {"url": target.url, "model": target.model, "context_window": target.context, "images": target.images}
        print_json(info | msgspec.to_builtins(setup))
    else:
        print(_as_text(target, setup))
    return 0


def _cards(address: str, key: str | None) -> list[ServedCard]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.Client(base_url=address, headers=headers, timeout=_TIMEOUT_SECONDS) as client:
            listing, readiness = client.get("/agent/v1/models"), client.get("/ready")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"cannot reach a proxy at {address} ({error}); start it, or correct --url") from error
    if listing.status_code == 401:
        raise SetupError(f"the proxy at {address} {'refused the key' if key else 'needs a key'}; give one with --key")
    if readiness.status_code == 503:  # Until it is ready, the proxy knows neither the model's name nor its context.
        raise SetupError(f"the proxy at {address} is not ready yet; {address}/ready tells why")
    try:
        return msgspec.json.decode(listing.content, type=ServedList).data
    except ValueError as error:
        raise SetupError(f"{address} does not answer as toolcall-proxy does; correct --url") from error


def _choose(cards: list[ServedCard], name: str | None) -> ServedCard:
    if name is None:
        chosen = [card for card in cards if not (card.parent or card.root)]
    else:  # Ollama lets clients leave out `:latest`.
        chosen = [card for card in cards if card.id == name] or [card for card in cards if card.id == f"{name}:latest"]
    if len(chosen) != 1:
        problem = f"serves no model {name!r}" if name else f"serves {len(chosen)} models"
        raise SetupError(f"the proxy {problem}; give --model one of {', '.join(repr(card.id) for card in cards)}")
    if not chosen[0].id.isprintable():
        raise SetupError(f"the model's name {chosen[0].id!r} cannot be printed; set --served-model-name")
    return chosen[0]


def _as_text(target: Target, setup: Setup) -> str:
    context = f"{target.context:,} tokens of context" if target.context else "context unknown"
    heading = f"{target.model} at {target.url}: {context}, {'supports' if target.images else 'no'} images"
    files = (f"# Put this in {path}, or merge it with what is there:\n{text}" for path, text in setup.files.items())
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in setup.environment.items())
    notes = "".join(f"# {note}\n" for note in (heading, *setup.notes))
    return "\n".join([notes, *files, f"# Then run:\n{exports}{shlex.join(setup.command)}"])
