"""Imports run one way, from the web layer down to the core."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "proxy" / "toolcall_proxy"
# Each layer may import only those before it.
LAYERS = [
    *("core", "settings", "schema", "formats", "parsing", "constraints", "templates", "prompting", "apis", "library"),
    *("memory", "backends", "models", "generation", "captures", "agents", "server", "cli"),
]
WEB = {"fastapi", "starlette", "sse_starlette", "uvicorn", "aiohttp", "httpx", "redis"}


def imports_of(layer):
    for file in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file.name, (prefix + alias.name).split(".")) for alias in node.names)


def test_every_package_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= {*LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    assert [(file, name) for file, name in imports_of(layer) if name[0] == "toolcall_proxy" and name[1] in above] == []


@pytest.mark.parametrize("layer", LAYERS[: LAYERS.index("library") + 1])
def test_the_library_and_all_below_it_import_no_web_library(layer):
    assert [(file, name) for file, name in imports_of(layer) if name[0] in WEB] == []
