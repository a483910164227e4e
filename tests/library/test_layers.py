"""Imports run one way, from the web layer down to the core."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "proxy" / "toolcall_proxy"
# Each layer may import only those before it.
LAYERS = [
    *("core", "settings", "schema", "formats", "parsing", "constraints", "templates", "prompting", "memory"),
    *("apis", "library", "backends", "models", "generation", "captures", "agents", "config", "server", "asgi"),
    *("comparison", "cli"),
]
WEB = {"fastapi", "starlette", "sse_starlette", "uvicorn", "aiohttp", "httpx", "redis"}


def imports_in(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imports_of(layer):
    for file in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        yield from ((file.name, name.split(".")) for name in imports_in(file))


def test_every_package_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= {*LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    assert [(file, name) for file, name in imports_of(layer) if name[0] == "toolcall_proxy" and name[1] in above] == []


@pytest.mark.parametrize("layer", [layer for layer in LAYERS[: LAYERS.index("library") + 1] if layer != "memory"])
def test_the_library_and_all_below_it_import_no_web_library(layer):
    """Only the Responses API's storage uses `memory`, which has a Valkey client. The library loads neither."""
    assert [(file, name) for file, name in imports_of(layer) if name[0] in WEB] == []


def test_no_modules_import_each_other():
    """Imports inside functions count too, as do those that are only for type annotations."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports_in(file)} & files.keys()
        for module, file in files.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # This raises a CycleError that names the modules.
    assert "toolcall_proxy.core.events" in graph["toolcall_proxy.generation.loop"]
