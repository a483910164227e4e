"""What a backend lists: the model that is served from it, and that model's LoRA adapters."""

import asyncio

from toolcall_proxy.backends import discovery
from toolcall_proxy.backends.base import Backend, ModelCard
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.errors import Outage, RequestError, SetupError
from toolcall_proxy.settings import ModelSettings

_BRIEF_SECONDS = 2.0


class Listing:
    def __init__(self, http: Http, settings: ModelSettings) -> None:
        self._http, self._settings = http, settings
        self.card: ModelCard | None = None
        self.adapters: dict[str, ModelCard] = {}
        self.ever_loaded: set[str] = set()
        self._read_count = self._newest_read = 0

    @property
    def engine(self) -> type[Backend]:
        """The engine, as far as the list alone tells."""
        return (self.card and discovery.named_engine(self._settings.backend, self.card)) or Backend

    @property
    def may_have_adapters(self) -> bool:
        """False if the engine has none, or the served model is itself an adapter."""
        return bool(self.card and not self.card.parent and self.engine.has_adapters)

    async def read(self, serving: ModelCard | None = None) -> ModelCard:
        """Ask the backend for its list. `serving` stays chosen for as long as it is listed."""
        self._read_count = number = self._read_count + 1
        card, adapters = await discovery.find_model(self._http, self._settings.backend_model, serving)
        if number > self._newest_read:  # a slow answer must not replace a newer one
            self._newest_read, self.card = number, card
            self.adapters = {one.id: one for one in adapters} if self.may_have_adapters else {}
            self.ever_loaded.update(self.adapters)
        return card

    async def adapter(self, name: str) -> ModelCard | None:
        """A trainer samples right after loading an adapter, so an unknown name makes this read the list again."""
        if name not in self.adapters and self.may_have_adapters:
            try:
                # A backend that has never had an adapter goes on serving while its list is slow or failing.
                async with asyncio.timeout(None if self.ever_loaded else _BRIEF_SECONDS):
                    await self.read(self.card)
            except (RequestError, SetupError, TimeoutError) as error:
                if self.ever_loaded:
                    raise Outage(
                        f"The adapters cannot be listed: {error}", status=503, code="model_not_ready"
                    ) from error
        return self.adapters.get(name)
