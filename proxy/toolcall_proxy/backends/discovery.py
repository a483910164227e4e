"""Finding out which engine is behind a URL, and which model and LoRA adapters it serves."""

import asyncio

from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, ModelCard
from toolcall_proxy.backends.engines.llamacpp import LlamaCpp
from toolcall_proxy.backends.engines.ollama import Ollama
from toolcall_proxy.backends.engines.openai import LlamaCppPython, OpenAI
from toolcall_proxy.backends.engines.sglang import Sglang
from toolcall_proxy.backends.engines.tgi import Tgi
from toolcall_proxy.backends.engines.vllm import Vllm
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.errors import Outage, RequestError, SetupError
from toolcall_proxy.settings import ModelSettings

_BY_NAME: dict[str, type[Backend]] = {engine.name: engine for engine in (Vllm, LlamaCpp, Tgi, Sglang, Ollama, OpenAI)}
# By the field `owned_by` of a model card.
_BY_OWNER: dict[str | None, type[Backend]] = {
    "vllm": Vllm,
    "vllm-frontend-rs": Vllm,
    "llamacpp": LlamaCpp,
    "sglang": Sglang,
    "me": LlamaCppPython,
    "koboldcpp": OpenAI,  # It imitates some of Ollama's routes, and would be mistaken for Ollama.
}
_BRIEF_SECONDS = 2.0


class _ModelList(Struct):
    data: list[ModelCard] | None = None


class Listing:
    """The latest answer of a backend's /v1/models: the card of the served model, and its LoRA adapters."""

    def __init__(self, http: Http, settings: ModelSettings) -> None:
        self._http, self._settings = http, settings
        self.card: ModelCard | None = None
        self.adapters: dict[str, ModelCard] = {}
        self.ever_loaded: set[str] = set()  # The names of all adapters so far, including those since unloaded.
        self._read_count = self._newest_read = 0

    @property
    def engine(self) -> type[Backend]:
        """The engine's class, or the base class if neither the settings nor the card name the engine."""
        return (self.card and _named_engine(self._settings.backend, self.card)) or Backend

    async def read(self, serving: ModelCard | None = None) -> ModelCard:
        """Read the list again. The model `serving` stays chosen for as long as it is listed."""
        self._read_count = number = self._read_count + 1
        card, adapters = await find_model(self._http, self._settings.backend_model, serving)
        if number > self._newest_read:  # A slow answer must not replace a newer answer.
            self._newest_read, self.card = number, card
            self.adapters = {adapter.id: adapter for adapter in adapters} if self._may_have_adapters else {}
            self.ever_loaded.update(self.adapters)
        return card

    async def adapter(self, name: str) -> ModelCard | None:
        """Find an adapter. A trainer samples right after loading one, so an unknown name rereads the list."""
        if name not in self.adapters and self._may_have_adapters:
            try:
                # A backend that has never had an adapter goes on serving while its list is slow or failing.
                async with asyncio.timeout(None if self.ever_loaded else _BRIEF_SECONDS):
                    await self.read(self.card)
            except (RequestError, SetupError, TimeoutError) as error:
                if self.ever_loaded:
                    message = f"The adapters cannot be listed: {error}"
                    raise Outage(message, status=503, code="model_not_ready") from error
        return self.adapters.get(name)

    @property
    def _may_have_adapters(self) -> bool:
        """False if the engine does not support adapters, or if the served model is itself an adapter."""
        return bool(self.card and not self.card.parent and self.engine.has_adapters)


async def find_model(
    http: Http, wanted: str | None, serving: ModelCard | None = None
) -> tuple[ModelCard, list[ModelCard]]:
    """Pick the model and its adapters from the backend's list. `serving` stays chosen for as long as it is listed."""
    listing: _ModelList | None = await http.json_if_offered("/v1/models", kind=_ModelList)
    if not listing and not serving and http.may_omit_v1:
        listing = await http.json_if_offered("/models", kind=_ModelList)
        http.omits_v1 |= bool(listing and listing.data)
    if listing:
        cards = {card.id: card for card in listing.data or ()}
        card = (serving and cards.get(serving.id)) or _choose_card(cards, wanted)
        base = cards.get(card.parent or "", card)  # An adapter's card has no context length and no template.
        adapters = [
            other for other in cards.values() if other.parent and cards.get(other.parent, base).hub_id == base.hub_id
        ]
        return replace(card, root=base.root, max_model_len=base.max_model_len), adapters
    if serving or wanted:
        return serving or ModelCard(wanted or ""), []
    if model := (await http.json_if_offered("/info") or {}).get("model_id"):  # Older TGI has no /v1/models.
        return ModelCard(str(model)), []
    raise SetupError("the backend lists no models at /v1/models; check --backend-url, or set --backend-model")


async def connect(http: Http, kind: str, card: ModelCard) -> Backend:
    """Detect the engine and inspect it. Raises Asleep rather than load the model."""
    engine = await _detect_engine(http, kind, card)
    return engine(http, card, await engine.inspect(http, card))


async def wake(http: Http, kind: str, card: ModelCard) -> None:
    """Make the backend load the model."""
    await (await _detect_engine(http, kind, card)).wake(http, card)


def _choose_card(cards: dict[str, ModelCard], wanted: str | None) -> ModelCard:
    if wanted is None:
        bases = [card for card in cards.values() if not card.parent] or [*cards.values()]
        if len(bases) != 1:
            names = ", ".join(card.id for card in bases) or "none"
            raise SetupError(f"the backend lists {len(bases)} models ({names}); choose one with --backend-model")
        return bases[0]
    if card := cards.get(wanted) or cards.get(f"{wanted}:latest"):
        return card
    raise SetupError(f"the backend has no model {wanted!r}; it lists {', '.join(cards) or 'none'}")


def _named_engine(kind: str, card: ModelCard) -> type[Backend] | None:
    """Return the engine that the setting `backend` or the model's card names, if either does."""
    owner = _BY_OWNER.get(card.owned_by)
    return owner if kind == "auto" or (kind == "openai" and owner is LlamaCppPython) else _BY_NAME[kind]


async def _detect_engine(http: Http, kind: str, card: ModelCard) -> type[Backend]:
    if engine := _named_engine(kind, card):
        return engine
    if "router" in (await http.json_if_offered("/info") or {}):
        return Tgi
    has_version = "version" in (await http.json_if_offered("/api/version") or {})
    return Ollama if has_version and await http.json_if_offered("/api/show", {"model": card.id}) else OpenAI
