"""Render a model's prompt, and parse its raw output into reasoning, text and tool calls."""

from proxy.core.answers import Answer, fold
from proxy.core.errors import RequestError, SetupError
from proxy.core.events import Arguments, CallAborted, CallEnd, CallStart, Event, Finish, Reasoning, Repair, Text
from proxy.library.model import Model
from proxy.library.parser import Parser
from proxy.library.prompt import Prompt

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
