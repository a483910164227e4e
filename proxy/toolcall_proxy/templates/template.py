"""Renders a Jinja chat template in a sandbox, with the same filters and settings as transformers."""

import functools
import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn, Protocol

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.nodes import Filter, For, Node
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.templates.sources import TemplateSource

MAX_CHARACTERS = 10_000_000  # This is about two million tokens.

_HARMLESS_TYPES = (str, LoopContext, Namespace)
_DICT_READERS = ("get", "items", "keys", "values")


class TemplateError(Exception):
    """The template raised an error instead of rendering this conversation."""


class Template(Protocol):
    """A chat template, which either the proxy or the backend applies."""

    source: TemplateSource
    # If true, the backend renders. Then `render` blocks on a request, and the messages keep OpenAI's shape.
    remote: bool

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str: ...


class JinjaTemplate:
    """A chat template that the proxy renders itself."""

    remote = False

    def __init__(self, source: TemplateSource) -> None:
        self.source = source
        try:
            self._plain = _compile(source.text)
            self._with_tools = _compile(source.tool_text or source.text)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"{source.origin}: line {error.lineno} of the template: {error.message}") from error

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        template = self._with_tools if tools else self._plain
        # A template with a macro leaves a reference cycle that keeps its inputs alive until the next garbage
        # collection. The template therefore gets shallow copies, which are emptied afterwards.
        messages, tools = [*map(dict.copy, messages)], tools and [*map(dict.copy, tools)]
        try:
            given = {"documents": None, **self.source.tokens, **variables, "messages": messages, "tools": tools}
            return template.render(given)
        except Exception as error:  # A template is third-party code, and its expressions may raise anything.
            raise TemplateError(str(error)) from error
        finally:
            for copy in messages + (tools or []):
                copy.clear()


class _LoopCheckpoints(NodeTransformer):
    """Puts a checkpoint at the start of each loop, so that a template that runs too long can be stopped."""

    def visit_For(self, node: For) -> Node:
        self.generic_visit(node)
        node.iter = Filter(
            node.iter, "checkpoint", [], [], None, None, lineno=node.lineno, environment=node.environment
        )
        return node


@jinja2.pass_context  # This keeps Jinja's compiler from optimising the filter away on a constant list.
def _checkpoint(context: Context, items: Any) -> Any:
    checkpoint()
    return items


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Overrides only the two hooks that Jinja documents for a sandbox's policy."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # The inherited check allows these too, but it takes a large part of a long history's rendering time.
        if type(obj) in _HARMLESS_TYPES or (type(obj) is dict and attr in _DICT_READERS):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def is_safe_callable(self, obj: Any) -> bool:
        if type(obj) is Macro:  # A recursive macro can run for a long time without any loop.
            checkpoint()
            return True
        return super().is_safe_callable(obj)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=32)
def _json_encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    return json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter of transformers. Unlike Jinja's own, it does not escape HTML or sort keys by default."""
    encoder = _json_encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys)
    if not indent:
        return encoder.encode(value)
    pieces, length = [], 0
    for piece in encoder.iterencode(value):  # Indentation can make a deeply nested value a hundred times as large.
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_CHARACTERS:
            raise OverflowError(f"a value takes more than {MAX_CHARACTERS:,} characters as JSON")
    return "".join(pieces)


@functools.lru_cache(maxsize=64)
def variables_in(text: str) -> frozenset[str]:
    """Return the names of the variables that a template may read from its caller."""
    return frozenset(jinja2.meta.find_undeclared_variables(_sandbox().parse(text)))


@functools.lru_cache(maxsize=64)
def _compile(text: str) -> jinja2.Template:
    sandbox = _sandbox()
    return sandbox.from_string(_LoopCheckpoints().visit(sandbox.parse(text)))


def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    sandbox.filters |= {"tojson": _tojson, "checkpoint": _checkpoint}
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox
