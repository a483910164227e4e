"""All the served models of all backends, and which of them a request names."""

import asyncio

from toolcall_proxy.backends.base import ModelCard
from toolcall_proxy.core.cpu_budget import RenderPool
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.models.served import ServedBackend, ServedModel, names_of, not_found, not_ready
from toolcall_proxy.settings import Settings


class ServedModels:
    """Holds one ServedBackend for each entry of the settings."""

    def __init__(self, settings: Settings) -> None:
        catalogue = Catalogue(settings.format_file)
        self.render_pool = RenderPool()
        self.backends = [ServedBackend(entry, settings, catalogue, self.render_pool) for entry in settings.models]

    @property
    def all(self) -> list[ServedModel]:
        return [model for backend in self.backends for model in backend.models]

    @property
    def names(self) -> list[str]:
        return names_of(self.all)

    def find(self, name: str | None) -> ServedModel:
        """Find a model by name. With only one backend, an unknown name may reach its main model."""
        if len(self.backends) == 1:
            return self.backends[0].find(name)
        if model := self._known(name):
            return model
        raise not_found(name, self.all)

    async def select(self, name: str | None, *, load: bool = True) -> ServedModel:
        """Choose a model for a request, which `ServedBackend.route` then confirms or corrects.

        If there is a main model to fall back on, this does not wait, so that a stream can send keep-alive events.
        """
        first = self.backends[0]
        if len(self.backends) == 1 and first.main:
            return first.known(name) or first.main
        if name and not self._known(name):
            await asyncio.gather(*(one.look_for(name, load=load) for one in self.backends), return_exceptions=True)
        return self.find(name)

    async def resolve(self, name: str | None) -> tuple[ServedModel, ModelCard]:
        """Return the model for a passed route, and the card of that model or of the named adapter.

        An unknown name gets a 404, even with one model. No chat template is needed, since embedding models have none.
        """
        host = (await self.select(name, load=False)).host
        if host.main and not host.main.card:
            await host.await_health_check()
        if name and not host.known(name):
            await host.look_for(name, load=False)
        model = host.find(name)
        if not model.card:
            raise not_ready(host.http.health.problem)
        if name and not host.known(name):
            raise not_found(name, self.all)
        return model, model.adapter(name) or model.card

    def _known(self, name: str | None) -> ServedModel | None:
        """A name that the settings give beats one that a backend gives."""
        found = [model for backend in self.backends if (model := backend.known(name))]
        own = [model for model in found if name in model.own_names]
        named = [model for model in own if name in (model.settings.name, *model.settings.aliases)]
        return next(iter(named or own or found), None)
