"""Render a model's prompt, and parse its raw output into reasoning, text and tool calls."""

import importlib.metadata

from toolcall_proxy.core.answers import Answer, fold
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.core.events import (
    Arguments,
    CallAborted,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Repair,
    Text,
)
from toolcall_proxy.library.model import Model
from toolcall_proxy.library.prompt import Parser, Prompt

__version__ = importlib.metadata.version("toolcall-proxy")

__all__ = [
    "Answer",
    "Arguments",
    "CallAborted",
    "CallEnd",
    "CallStart",
    "Event",
    "Finish",
    "Model",
    "Parser",
    "Prompt",
    "Reasoning",
    "Repair",
    "RequestError",
    "SetupError",
    "Text",
    "fold",
]
