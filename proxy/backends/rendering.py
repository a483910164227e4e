"""A template that the backend applies, for models that have no Jinja one."""

import asyncio

from proxy.backends.base import Backend
from proxy.core.errors import RequestError
from proxy.core.wire import Json
from proxy.templates.sources import TemplateSource
from proxy.templates.template import Refusal


class BackendTemplate:
    """Create it on the event loop. `render` blocks until the backend answers, so call it from another thread."""

    remote = True

    def __init__(self, backend: Backend) -> None:
        self.source = TemplateSource("rendered by the backend").completed_by(backend.facts.source)
        self._backend = backend
        self._loop = asyncio.get_running_loop()

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        variables = dict(variables)
        body: Json = {"model": self._backend.card.id, "messages": messages}
        body |= {"add_generation_prompt": variables.pop("add_generation_prompt"), "chat_template_kwargs": variables}
        if tools:
            body["tools"] = tools
        try:
            return asyncio.run_coroutine_threadsafe(self._backend.render(body), self._loop).result()
        except RequestError as error:
            # llama.cpp answers a template's refusal with a 500.
            if error.status == 400 or error.code == "backend_error":
                raise Refusal(error.message) from error
            raise
