"""Finding out which engine stands behind a URL, and which model it serves."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.backends.base import Backend, Card
from proxy.backends.engines.llamacpp import LlamaCpp
from proxy.backends.engines.ollama import Ollama
from proxy.backends.engines.openai import OpenAI
from proxy.backends.engines.sglang import Sglang
from proxy.backends.engines.tgi import Tgi
from proxy.backends.engines.vllm import Vllm
from proxy.backends.http import Http
from proxy.core.errors import SetupError

_ADAPTERS: dict[str, type[Backend]] = {one.name: one for one in (Vllm, LlamaCpp, Tgi, Sglang, Ollama, OpenAI)}


class ModelList(Struct):
    data: list[Card] | None = None


async def find_card(http: Http, wanted: str | None, serving: Card | None = None) -> Card:
    """Pick the model from the backend's list, which also shows that it is up. `serving` stays chosen while listed."""
    listing: ModelList | None = await http.json_if_offered("/v1/models", kind=ModelList)
    if listing:
        cards = listing.data or []
        card = next((card for card in cards if serving and card.id == serving.id), None) or _choose_card(cards, wanted)
        base = next((one for one in cards if one.id == card.parent), card)  # an adapter has no length or template
        return replace(card, root=base.root, max_model_len=base.max_model_len)
    if serving:
        return serving
    if wanted:
        return Card(wanted)
    if model := (await http.json_if_offered("/info") or {}).get("model_id"):  # older TGI
        return Card(str(model))
    raise SetupError("the backend lists no models at /v1/models; check --backend-url, or set --backend-model")


async def connect(http: Http, kind: str, card: Card) -> Backend:
    """Detect the engine and inspect it. Raises Asleep rather than load the model."""
    adapter = await _adapter(http, kind, card)
    return adapter(http, card, await adapter.inspect(http, card))


async def wake(http: Http, kind: str, card: Card) -> None:
    await (await _adapter(http, kind, card)).wake(http, card)


def _choose_card(cards: list[Card], wanted: str | None) -> Card:
    names = ", ".join(card.id for card in cards) or "none"
    if wanted is None:
        if len(cards) != 1:
            raise SetupError(f"the backend lists {len(cards)} models ({names}); choose one with --backend-model")
        return cards[0]
    for card in cards:
        if card.id in (wanted, f"{wanted}:latest"):
            return card
    raise SetupError(f"the backend has no model {wanted!r}; it lists {names}")


async def _adapter(http: Http, kind: str, card: Card) -> type[Backend]:
    if kind != "auto":
        return _ADAPTERS[kind]
    if card.owned_by in (Vllm.name, LlamaCpp.name, Sglang.name):
        return _ADAPTERS[card.owned_by]
    if "router" in (await http.json_if_offered("/info") or {}):
        return Tgi
    return Ollama if "version" in (await http.json_if_offered("/api/version") or {}) else OpenAI
