"""A model's chat template and format, which turn a request into a Prompt."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.chat import Effort
from toolcall_proxy.core.client_json import read_body
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.prompting.prompt import build_completion_request
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.template import JinjaTemplate


@dataclass(frozen=True, repr=False)
class Model:
    """Renders prompts for one model. Create it with `Model.load`. It is safe to share between threads."""

    capabilities: TemplateCapabilities  # This is not part of the public interface.

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        format: str = "auto",
        reasoning: str = "auto",
        format_files: Iterable[str | os.PathLike[str]] = (),
        revision: str | None = None,
    ) -> "Model":
        """Load a Hugging Face id, a model folder, a tokenizer_config.json, a GGUF or .jinja file, without weights.

        Raises SetupError if the template, a format file or a format's name is wrong.
        """
        paths = [format_files] if isinstance(format_files, str | os.PathLike) else format_files
        catalogue = Catalogue(os.fspath(path) for path in paths)
        template = JinjaTemplate(sources.load(os.fspath(source), revision))
        return cls(TemplateCapabilities(template, catalogue, format, reasoning))

    @property
    def format(self) -> str:
        """The name of the tool-call format that was named or detected."""
        return self.capabilities.format.name

    @property
    def warnings(self) -> list[str]:
        """Problems found in loading, such as a named format that cannot parse the template's own calls."""
        return template_warnings(self.capabilities)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        response_format: Mapping[str, Any] | None = None,
        reasoning_effort: Effort | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        grammar: bool = False,
    ) -> Prompt:
        """Render a request, given as the fields of OpenAI's Chat Completions API. Raises RequestError if it is bad.

        `grammar` says that the engine takes a GBNF grammar. Otherwise an assistant prefix forces a call.
        """
        request = {
            "messages": messages,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "response_format": response_format,
            "reasoning_effort": reasoning_effort,
            "chat_template_kwargs": chat_template_kwargs,
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "interventions": [],  # They need further generations, so the prompt must not count on one.
        }
        # Going through JSON applies the server's limits, and copies values that the caller may change later.
        try:
            body = json.dumps(request, default=_as_json).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The request cannot be written as JSON: {error}", code="invalid_json") from error
        chat, _ = CHAT.read(read_body(body))
        completion = build_completion_request(chat, self.capabilities, "grammar" if grammar else "nothing")
        return Prompt(chat, self.capabilities, completion)


def template_warnings(capabilities: TemplateCapabilities) -> list[str]:
    """Return the problems with a template and its format that do not prevent their use."""
    found = [capabilities.choice.warning]
    if capabilities.template.source.lacks_eos:
        found.append("the template writes eos_token, whose text is unknown; name the model's folder instead")
    return [*filter(None, found)]


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}; pass dicts, lists, strings and numbers")
