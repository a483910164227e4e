"""Finding out which engine is behind a URL, and which models and LoRA adapters it lists."""

from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, ModelCard
from toolcall_proxy.backends.engines.llamacpp import LlamaCpp, LlamaSwap
from toolcall_proxy.backends.engines.ollama import Ollama
from toolcall_proxy.backends.engines.openai import LlamaCppPython, OpenAI
from toolcall_proxy.backends.engines.sglang import Sglang
from toolcall_proxy.backends.engines.tgi import Tgi
from toolcall_proxy.backends.engines.vllm import Vllm
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.settings import ModelSettings

_BY_NAME: dict[str, type[Backend]] = {engine.name: engine for engine in (Vllm, LlamaCpp, Tgi, Sglang, Ollama, OpenAI)}
# By the field `owned_by` of a model card.
_BY_OWNER: dict[str | None, type[Backend]] = {
    "vllm": Vllm,
    "vllm-frontend-rs": Vllm,
    "llamacpp": LlamaCpp,
    "sglang": Sglang,
    "llama-swap": LlamaSwap,
    "me": LlamaCppPython,
    "koboldcpp": OpenAI,  # It imitates some of Ollama's routes, and would be mistaken for Ollama.
}
# The owners that need an adapter of their own, although the setting `backend` names the engine that they extend.
_VARIANTS = {("openai", LlamaCppPython), ("llamacpp", LlamaSwap)}


class _ModelList(Struct):
    data: list[ModelCard] | None = None


class Listing:
    """The latest answer of a backend's /v1/models. Reading it loads no model."""

    def __init__(self, http: Http, settings: ModelSettings) -> None:
        self._http, self._settings = http, settings
        self.cards: dict[str, ModelCard] = {}
        self._detected: type[Backend] | None = None  # The engine, if only its routes give it away.
        self._read_count = self._newest_read = 0

    async def read(self) -> None:
        """Read the list again."""
        self._read_count = number = self._read_count + 1
        cards = await self._fetch()
        unnamed = any(not _named_engine(self._settings.backend, card) for card in cards)
        if unnamed and (not self._detected or self._http.health.may_have_restarted):
            self._detected = await _detect_engine(self._http)
        if number > self._newest_read:  # A slow answer must not replace a newer answer.
            self._newest_read = number
            self.cards = {
                card.id: card if self.engine(card).dates_models else replace(card, created=None) for card in cards
            }

    def engine(self, card: ModelCard) -> type[Backend]:
        return _named_engine(self._settings.backend, card) or self._detected or OpenAI

    @property
    def models(self) -> list[ModelCard]:
        """One card for each model, without its further names and its LoRA adapters."""
        distinct: dict[str, ModelCard] = {}
        for card in [card for card in self.cards.values() if not card.parent] or self.cards.values():
            distinct.setdefault(self._weights(card), card)
        return [*distinct.values()]

    def find(self, name: str) -> ModelCard | None:
        """Find a model or a LoRA adapter by the backend's name for it. Ollama lets clients leave out `:latest`."""
        card = self.cards.get(name) or self.cards.get(f"{name}:latest")
        if card and (base := self.cards.get(card.parent or "")):  # An adapter's card has no context and no template.
            return replace(card, root=base.root, max_model_len=base.max_model_len)
        return card

    def names_of(self, card: ModelCard) -> list[str]:
        """Return the card's id, followed by the further names under which the same model is listed."""
        if not self.engine(card).has_adapters:
            return [card.id]
        same = (other.id for other in self.cards.values() if self._weights(other) == self._weights(card))
        return [*dict.fromkeys([card.id, *same])]

    def adapters_of(self, card: ModelCard) -> dict[str, ModelCard]:
        if card.parent or not self.engine(card).has_adapters:
            return {}
        return {
            other.id: other
            for other in self.cards.values()
            if other.parent and self.cards.get(other.parent, card).hub_id == card.hub_id
        }

    def _weights(self, card: ModelCard) -> str:
        """Identify a model. vLLM lists one card for each name in its --served-model-name, all with the same root."""
        return card.root if card.root and not card.parent and self.engine(card).has_adapters else card.id

    async def _fetch(self) -> list[ModelCard]:
        http = self._http
        listed: _ModelList | None = await http.json_if_offered("/v1/models", kind=_ModelList)
        if not listed and not self.cards and http.may_omit_v1:
            listed = await http.json_if_offered("/models", kind=_ModelList)
            http.omits_v1 |= bool(listed and listed.data)
        if listed:
            return listed.data or []
        if known := [*self.cards.values()] or [*map(ModelCard, self._settings.backend_model)]:
            return known
        if model := (await http.json_if_offered("/info") or {}).get("model_id"):  # Older TGI has no /v1/models.
            return [ModelCard(str(model))]
        raise SetupError("the backend lists no models at /v1/models; check --backend-url, or set --backend-model")


def _named_engine(kind: str, card: ModelCard) -> type[Backend] | None:
    """Return the engine that the setting `backend` or the model's card names, if either does."""
    owner = _BY_OWNER.get(card.owned_by)
    return owner if kind == "auto" or (kind, owner) in _VARIANTS else _BY_NAME[kind]


async def _detect_engine(http: Http) -> type[Backend]:
    if "router" in (await http.json_if_offered("/info") or {}):
        return Tgi
    has_version = "version" in (await http.json_if_offered("/api/version") or {})
    return Ollama if has_version and "models" in (await http.json_if_offered("/api/ps") or {}) else OpenAI
