"""Render a model's prompt, and parse its raw output into reasoning, text and tool calls."""

from proxy.core.answers import fold
from proxy.library.parser import Parser

__all__ = ["Parser", "fold"]
