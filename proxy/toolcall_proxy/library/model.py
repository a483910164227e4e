"""A model's chat template and format, which turn a request into a Prompt."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.chat import Chat, Effort
from toolcall_proxy.core.client_json import read_body
from toolcall_proxy.core.completion import Support
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.prompting.prompt import build_completion_request
from toolcall_proxy.settings import Thinking
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.template import JinjaTemplate
from toolcall_proxy.templates.traits import VisionSupport


@dataclass(frozen=True, repr=False)
class Model:
    """Renders prompts for one model. Get one from `Model.load`, and share it between threads as you like."""

    # These three and `render_chat` are the server's, and no part of the public interface.
    capabilities: TemplateCapabilities
    vision: VisionSupport | None = None
    thinking: Thinking = "auto"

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
        """Load a Hugging Face id, a model folder, a tokenizer_config.json or a .jinja file. No weights are read.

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
        """What loading found doubtful, such as a named format that does not read the template's own calls."""
        found = [self.capabilities.choice.warning]
        if self.capabilities.template.source.lacks_eos:
            found.append("the template writes eos_token, whose text is unknown; name the model's folder instead")
        return [*filter(None, found)]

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

        `grammar` says that the engine takes a GBNF grammar. Without one, a call is forced by writing its beginning.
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
        }
        # Going through JSON applies the server's limits, and copies values that the caller may change later.
        try:
            body = json.dumps(request, default=_as_json).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The request cannot be written as JSON: {error}", code="invalid_json") from error
        return self.render_chat(CHAT.read(read_body(body))[0], "grammar" if grammar else "nothing")

    def render_chat(self, chat: Chat, support: Support) -> Prompt:
        """Render for an engine that can enforce `support`. A fixed thinking mode overrides the request's."""
        if self.thinking != "auto":
            on = "medium" if chat.effort in (None, "none") else chat.effort
            effort: Effort = "none" if self.thinking == "off" else on
            switches = self.capabilities.efforts[effort]
            variables = {key: one for key, one in chat.template_variables.items() if key not in switches}
            chat = replace(chat, effort=effort, template_variables=variables)
        return Prompt(chat, self.capabilities, build_completion_request(chat, self.capabilities, support, self.vision))


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}; pass dicts, lists, strings and numbers")
