"""llama-swap, which starts a server for each model on request, and usually stops the previous one.

Every route that names a model starts that model, so only a client's request may lead to one.
"""

from urllib.parse import quote

from msgspec import Struct

from toolcall_proxy.backends.base import Asleep, Backend, ModelCard
from toolcall_proxy.backends.engines.llamacpp import LlamaCpp
from toolcall_proxy.backends.engines.openai import OpenAI
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.errors import RequestError


class _Process(Struct):
    model: str = ""
    state: str = ""


class _Processes(Struct):
    running: list[_Process] = []


class LlamaSwap(LlamaCpp):
    """A llama.cpp server behind llama-swap. The route /health is llama-swap's own, and starts no model."""

    name = "llama-swap"

    @classmethod
    async def connect(cls, http: Http, card: ModelCard, *, wake: bool) -> Backend:
        """A model that is not served by llama.cpp has no /props, and gets the adapter for plain servers."""
        if not wake:  # Even a model that is listed as loaded may be stopped by now, and a query would restart it.
            raise Asleep
        try:
            await (await http.open(f"/props?model={quote(card.id)}")).aclose()
        except RequestError as error:
            if error.code != "backend_refused":
                raise
            return await OpenAI.connect(http, card, wake=True)
        return await super().connect(http, card, wake=True)

    @classmethod
    def swaps_models(cls, card: ModelCard) -> bool:
        return True

    @classmethod
    async def is_loaded(cls, http: Http, card: ModelCard) -> bool:
        processes: _Processes = await http.json("/running", kind=_Processes)
        return _Process(card.id, "ready") in processes.running

    @classmethod
    def metrics_path(cls, card: ModelCard) -> str:
        return "/metrics"

    @classmethod
    def _path(cls, route: str, card: ModelCard) -> str:
        return f"/upstream/{quote(card.id)}{route}"
