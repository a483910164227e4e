"""Collects all that the proxy learns from a model's chat template into one object."""

from msgspec.structs import replace

from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.templates import control_tokens
from toolcall_proxy.templates.detection import choose_format, detect_reasoning, mentions, with_shown_reasoning
from toolcall_proxy.templates.escaping import TokenEscaper
from toolcall_proxy.templates.probes import Prober
from toolcall_proxy.templates.switches import effort_variables, reasoning_switch
from toolcall_proxy.templates.template import Template
from toolcall_proxy.templates.traits import traits_of

# vLLM and TGI accept at most this many stop strings.
_MAX_STOPS = 4


class TemplateCapabilities:
    """A model's tool call format, its control tokens, and the histories that its template can render.

    They are found once, by rendering probes. `parser` and `reasoning_parser` are each a name or "auto".
    `reserved_strings` are further strings that the backend acts on, so they are escaped like control tokens.
    """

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
        self.traits = traits_of(prober, source.origin)
        self.efforts, self.reasoning_switch = effort_variables(prober), reasoning_switch(prober)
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
        forgeable = control_tokens.forgeable_tokens(prober, source, self.format) - written_markers
        escaped_tokens = forgeable.union(reserved_strings)
        result_tags = control_tokens.result_tags(prober, self.format)
        self.escaper = TokenEscaper(escaped_tokens, also_restored=result_tags)
        self.result_escaper = TokenEscaper(escaped_tokens | result_tags)  # For the content of tool results.
        self.thinks = bool(format.reasoning) and (
            template.remote or reasoning_parser != "auto" or mentions(source, format.reasoning)
        )
        # If the template does not list the tools, the proxy describes them in the system message.
        self.describes_tools = not self.traits.lists_tools
        marker_tokens = control_tokens.marker_tokens(self.format) | written_markers
        # The backend already stops at EOS by its token id. As a stop string, EOS would also end an answer that merely
        # contains the text </s>.
        template_text = source.text + source.tool_text + prober.chat()
        closers = {marker for call in format.call for marker in call.close}
        stops = (
            end
            for end in self.format.end
            if end in template_text and end not in (source.tokens.get("eos_token"), *closers)
        )
        self.message_delimiters = control_tokens.message_delimiters(prober, self.format)
        self.stops = tuple(stops)[:_MAX_STOPS]
        # These are the special tokens that the backend must keep in its output, because the parser needs them.
        self.preserved = tuple(sorted(marker_tokens.union(self.stops)))
