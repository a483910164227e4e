"""Finding out which engine stands behind a URL, and which model it serves."""

from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.backends.base import Backend, ModelCard
from toolcall_proxy.backends.engines.llamacpp import LlamaCpp
from toolcall_proxy.backends.engines.llamacpp_python import LlamaCppPython
from toolcall_proxy.backends.engines.ollama import Ollama
from toolcall_proxy.backends.engines.openai import OpenAI
from toolcall_proxy.backends.engines.sglang import Sglang
from toolcall_proxy.backends.engines.tgi import Tgi
from toolcall_proxy.backends.engines.vllm import Vllm
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.errors import SetupError

_BY_NAME: dict[str, type[Backend]] = {one.name: one for one in (Vllm, LlamaCpp, Tgi, Sglang, Ollama, OpenAI)}
_BY_OWNER: dict[str | None, type[Backend]] = {
    "vllm": Vllm,
    "llamacpp": LlamaCpp,
    "sglang": Sglang,
    "me": LlamaCppPython,
    "koboldcpp": OpenAI,  # it imitates some of Ollama's routes
}


class ModelList(Struct):
    data: list[ModelCard] | None = None


async def find_card(http: Http, wanted: str | None) -> ModelCard:
    return (await find_model(http, wanted))[0]


async def find_model(
    http: Http, wanted: str | None, serving: ModelCard | None = None
) -> tuple[ModelCard, list[ModelCard]]:
    """Pick the model and its adapters from the backend's list. `serving` stays chosen for as long as it is listed."""
    listing: ModelList | None = await http.json_if_offered("/v1/models", kind=ModelList)
    if not listing and not serving and http.may_omit_v1:
        listing = await http.json_if_offered("/models", kind=ModelList)
        http.omits_v1 |= bool(listing and listing.data)
    if listing:
        cards = {card.id: card for card in listing.data or ()}
        card = (serving and cards.get(serving.id)) or _choose_card(cards, wanted)
        base = cards.get(card.parent or "", card)  # an adapter has no length or template
        adapters = [one for one in cards.values() if one.parent and cards.get(one.parent, base).hub_id == base.hub_id]
        return replace(card, root=base.root, max_model_len=base.max_model_len), adapters
    if serving or wanted:
        return serving or ModelCard(wanted or ""), []
    if model := (await http.json_if_offered("/info") or {}).get("model_id"):  # older TGI
        return ModelCard(str(model)), []
    raise SetupError("the backend lists no models at /v1/models; check --backend-url, or set --backend-model")


def named_engine(kind: str, card: ModelCard) -> type[Backend] | None:
    """The engine that the setting `backend` or the model's card names, if either does."""
    owner = _BY_OWNER.get(card.owned_by)
    return owner if kind == "auto" or (kind == "openai" and owner is LlamaCppPython) else _BY_NAME[kind]


async def connect(http: Http, kind: str, card: ModelCard) -> Backend:
    """Detect the engine and inspect it. Raises Asleep rather than load the model."""
    engine = await _engine(http, kind, card)
    return engine(http, card, await engine.inspect(http, card))


async def wake(http: Http, kind: str, card: ModelCard) -> None:
    await (await _engine(http, kind, card)).wake(http, card)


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


async def _engine(http: Http, kind: str, card: ModelCard) -> type[Backend]:
    if engine := named_engine(kind, card):
        return engine
    if "router" in (await http.json_if_offered("/info") or {}):
        return Tgi
    has_version = "version" in (await http.json_if_offered("/api/version") or {})
    return Ollama if has_version and await http.json_if_offered("/api/show", {"model": card.id}) else OpenAI
