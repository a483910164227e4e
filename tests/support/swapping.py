"""Mock backends that list several models, and load each on request."""

import re

from aiohttp import web

from tests.support.backend import FakeBackend, Refused
from tests.support.gguf_files import write_gguf


class Router(FakeBackend):
    """llama.cpp's router with room for one model. Each model's template begins with its name in brackets."""

    owner = "llamacpp"

    def __init__(self, *models, **options):
        super().__init__("llamacpp", models=models, **options)
        self.running, self.started, self.queries, self.shared_template = None, [], [], self.template

    def _cards(self):
        arguments = ["llama-server", "--ctx-size", "8192", "--parallel", "2"]
        return [
            {
                "id": name,
                "owned_by": self.owner,
                "created": len(self.paths),
                "status": {"value": "loaded" if name == self.running else "unloaded", "args": arguments},
            }
            for name in self.models
        ]

    def _admit(self, request, body, routes):
        self.queries.append(request.path_qs)
        if name := body.get("model") or request.query.get("model"):
            if name != self.running and request.query.get("autoload") == "false":
                raise Refused("model is not loaded")
            self._run(name)

    def _run(self, name):
        if name == "huge":
            raise Refused("model name=huge failed to load", 500)
        if name != self.running:
            self.running = name
            self.started.append(name)
        self.template = "{% if" if name == "broken" else f"[{name}]{self.shared_template}"


class Swap(Router):
    """llama-swap. It forwards few routes by their model, and the rest under /upstream. Each starts the model."""

    owner = "llama-swap"
    forwarded = "/props", "/completion"

    def _cards(self):
        cards = super()._cards()
        return [card | {"status": {"value": card["status"]["value"]}, "meta": {"n_ctx": 4096}} for card in cards]

    def _admit(self, request, body, routes):
        if request.path in self.forwarded:
            self._run(request.query.get("model") or body["model"])

    async def _handle(self, request):
        if upstream := re.fullmatch("/upstream/([^/]+)(/.*)", request.path):
            self._run(upstream[1])
            return await super()._handle(request.clone(rel_url=upstream[2]))
        if request.path == "/running":
            return web.json_response({"running": [{"model": self.running, "state": "ready"}] if self.running else []})
        if request.path not in ("/v1/models", *self.forwarded):
            return web.Response(text="OK") if request.path == "/health" else web.Response(status=404)
        return await super()._handle(request)


class Ollama(FakeBackend):
    """Each model has a GGUF file in `folder`. The one in memory is the one that generated last."""

    def __init__(self, folder, **templates):
        super().__init__("ollama")
        self.folder, self.files, self.versions = folder, {}, 0
        for name, template in templates.items():
            self.create(name, template)

    def create(self, name, template):
        self.versions += 1
        file = write_gguf(self.folder / f"sha256-{self.versions:064}", template)
        self.files = self.files | {f"{name}:latest": (file, self.versions)}

    def _cards(self):
        return [{"id": name, "owned_by": "library", "created": time} for name, (_, time) in self.files.items()]

    def _pages(self, body):
        pages = super()._pages(body)

        def show():
            modelfile = f"# FROM {body['model']}\n\nFROM {self.files[body['model']][0]}\nTEMPLATE {{{{ .Prompt }}}}\n"
            return pages["/api/show"]() | {"modelfile": modelfile, "parameters": "num_ctx 4096"}

        running = [{"name": request["model"]} for request in self.requests[-1:]]
        return pages | {"/api/show": show, "/api/ps": lambda: {"models": running}}
