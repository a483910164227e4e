"""One model's way from a Chat to a prompt: its template, with all that probing the template has shown."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.chat import Chat
from proxy.errors import RequestError
from proxy.formats.catalogue import Catalogue
from proxy.parsing.turn import Start, start_of
from proxy.prompting import history, tokens
from proxy.prompting.detection import choose_format, detect_reasoning, explains_calls, mentions
from proxy.prompting.guard import Guard
from proxy.prompting.instructions import describe_answer, describe_tools
from proxy.prompting.probes import Prober
from proxy.prompting.template import Json, Refusal, Template
from proxy.prompting.thinking import effort_variables
from proxy.prompting.traits import traits_of

# Put at the end of a message that is to be continued, to show where to cut the prompt.
_CUT_HERE = "\ue000CONTINUE\ue000"
# vLLM and TGI take no more stop strings.
_MAX_STOPS = 4


class Prompt(NamedTuple):
    text: str
    start: Start
    guarded: bool  # a control token in the request was broken, so the output may hold that spelling


class Prompter:
    """`hazards` are further texts that the backend would act on if a prompt held them."""

    def __init__(
        self,
        template: Template,
        catalogue: Catalogue,
        parser: str,
        reasoning_parser: str,
        hazards: tuple[str, ...] = (),
    ) -> None:
        self.template, source, prober = template, template.source, Prober(template)
        self._traits = traits_of(prober, source.origin)
        self.choice = choose_format(parser, catalogue, prober, self._traits, source)
        if parser == reasoning_parser == "auto":
            reasoning_parser = detect_reasoning(self.choice.format, catalogue, source)
        self.reasoning_parser = reasoning_parser
        format = catalogue.with_reasoning(self.choice.format, reasoning_parser)
        self.format = replace(format, end=tokens.turn_enders(prober, source, format))
        self.guard = Guard(tokens.forgeable(prober, source, self.format).union(hazards))
        self.thinks = bool(format.reasoning) and (
            template.remote or reasoning_parser != "auto" or mentions(source, format.reasoning)
        )
        self.describes_tools = not self._traits.lists_tools or not (
            self._traits.writes_calls or parser != "auto" or explains_calls(source, format)
        )
        kept = tokens.marker_tokens(self.format)
        # The backend stops at EOS by its id. As a string it would also end an answer that merely holds </s>.
        written = source.text + source.tool_text + prober.chat()
        closers = {marker for call in format.call for marker in call.close}
        stops = (
            end for end in self.format.end if end in written and end not in (source.tokens.get("eos_token"), *closers)
        )
        self.stops = tuple(stops)[:_MAX_STOPS]
        self.preserved = tuple(sorted(kept.union(self.stops)))
        self._efforts = effort_variables(template)

    def render(self, chat: Chat) -> Prompt:
        traits = self._traits
        messages = history.to_messages(chat.messages, traits, self.format)
        tools = [self._tool(tool.name, tool.description, tool.parameters) for tool in chat.offered_tools]
        inputs: list[Any] = [messages, tools, chat.documents, chat.answer_schema]
        guarded = self.guard.needed(inputs)
        messages, tools, documents, answer_schema = self.guard.protect(inputs) if guarded else inputs

        instructions = [describe_tools(tools, self.format)] if tools and self.describes_tools else []
        if answer_schema is not None:
            instructions.append(describe_answer(answer_schema))
        continued = self._mark_cut(messages[-1]) if chat.continue_final_message else ""
        messages = history.repair(messages, instructions, traits, self.format)

        variables = (
            chat.default_variables | (self._efforts[chat.effort] if chat.effort else {}) | chat.template_variables
        )
        variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
        if documents:
            variables["documents"] = documents
        listed = tools if tools and not self.describes_tools else [] if traits.needs_tool_list else None
        try:
            text = self.template.render(messages, listed, variables)
        except Refusal as refusal:
            raise RequestError(f"The chat template refused the request: {refusal}", code="template_error") from refusal
        if chat.continue_final_message:
            text, found, _ = text.rpartition(_CUT_HERE)
            if not found:
                raise RequestError("The chat template leaves the last message out", param="continue_final_message")
        return Prompt(text, start_of(self.format, text, continued), guarded)

    def _mark_cut(self, message: Json) -> str:
        field = self._traits.reasoning_field
        field = field if field in message and not message["content"] else "content"
        text: str = message[field]
        message[field] += _CUT_HERE
        return text

    def _tool(self, name: str, description: str, parameters: Json) -> Json:
        parameters = parameters if self._traits.takes_type_lists else _single_types(parameters)
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _single_types(schema: Any) -> Any:
    """The schema with each list of types cut down to its first that is not null."""
    if isinstance(schema, list):
        return [*map(_single_types, schema)]
    if not isinstance(schema, dict):
        return schema
    plain = {key: _single_types(value) for key, value in schema.items()}
    if isinstance(plain.get("type"), list):
        plain["type"] = next((name for name in plain["type"] if name != "null"), "null")
    return plain
