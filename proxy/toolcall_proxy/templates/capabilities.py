"""What a model's template shows of it: its format, its control tokens, and what it can render."""

from msgspec.structs import replace

from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.templates import control_tokens
from toolcall_proxy.templates.detection import choose_format, detect_reasoning, mentions, with_shown_reasoning
from toolcall_proxy.templates.escaping import TokenEscaper
from toolcall_proxy.templates.probes import Prober
from toolcall_proxy.templates.template import Template
from toolcall_proxy.templates.traits import effort_variables, traits_of

# vLLM and TGI take no more stop strings.
_MAX_STOPS = 4


class TemplateCapabilities:
    """All that is found once for a model. `hazards` are further texts to guard, which the backend acts on."""

    def __init__(
        self,
        template: Template,
        catalogue: Catalogue,
        parser: str,
        reasoning_parser: str,
        reserved_strings: tuple[str, ...] = (),
    ) -> None:
        parser, reasoning_parser = ("auto" if name.lower() == "auto" else name for name in (parser, reasoning_parser))
        self.template, source, prober = template, template.source, Prober(template)
        self.efforts = effort_variables(template)
        self.traits = traits_of(prober, source.origin)
        self.choice = choose_format(parser, catalogue, prober, self.traits)
        detected = parser == reasoning_parser == "auto"
        if detected:
            reasoning_parser = detect_reasoning(self.choice.format, catalogue, source)
        self.reasoning_parser = reasoning_parser
        format = catalogue.with_reasoning(self.choice.format, reasoning_parser)
        self.format = format = replace(format, end=control_tokens.turn_end_tokens(prober, format))
        if detected:
            self.format = format = with_shown_reasoning(format, prober)
        written_markers = control_tokens.written_marker_tokens(prober, self.format)
        escaped_tokens = (control_tokens.forgeable(prober, source, self.format) - written_markers).union(
            reserved_strings
        )
        result_tags = control_tokens.result_tags(prober, self.format)
        self.escaper = TokenEscaper(escaped_tokens, also_restored=result_tags)
        self.result_escaper = TokenEscaper(escaped_tokens | result_tags)  # for the content of tool results
        self.thinks = bool(format.reasoning) and (
            template.remote or reasoning_parser != "auto" or mentions(source, format.reasoning)
        )
        self.describes_tools = not self.traits.lists_tools
        kept = control_tokens.marker_tokens(self.format) | written_markers
        # The backend stops at EOS by its id. As a string it would also end an answer that merely holds </s>.
        written = source.text + source.tool_text + prober.chat()
        closers = {marker for call in format.call for marker in call.close}
        stops = (
            end for end in self.format.end if end in written and end not in (source.tokens.get("eos_token"), *closers)
        )
        self.stops = tuple(stops)[:_MAX_STOPS]
        self.preserved = tuple(sorted(kept.union(self.stops)))
