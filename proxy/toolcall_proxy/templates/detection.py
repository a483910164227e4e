"""Detects a template's tool call format: it renders a probe call, and picks the format that parses the call back."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.formats.definition import HOLE, Format, Pair, fill, lead
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.parsing.lexer.patterns import Markers
from toolcall_proxy.templates import control_tokens, deriving, probes, samples
from toolcall_proxy.templates.probes import Prober
from toolcall_proxy.templates.samples import Sample, call_sample
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import Template
from toolcall_proxy.templates.traits import Traits, traits_of

FALLBACK = "hermes"
# This call tells apart the formats that differ only in how they trim a value.
_PADDED_CALL: probes.ProbeCall = probes.TOOL, {"first": "\n ProbeValue \n", "second": "007"}
_DERIVED = "no built-in format fits, so this one was derived from the template; `formats --derive` prints it"


class Choice(NamedTuple):
    """The chosen format, with the reason and any warning for the log."""

    format: Format
    reason: str
    warning: str = ""
    # The model knows this syntax, from its training or from the template's instructions. If not, the proxy explains it.
    explained: bool = True


class _Fit(NamedTuple):
    """How well a format parses the probe's call. Fits are compared as tuples, and the greater is the better."""

    clean: bool  # No repair was needed, and no text was left over.
    exact: bool  # No argument value was changed.
    no_leading_text: bool  # No text was left before the call. Such text would reach the client with every call.
    rank: tuple[int, ...]


def choose_format(name: str, catalogue: Catalogue, prober: Prober, traits: Traits) -> Choice:
    """Detect the format if `name` is "auto". Otherwise use the named one, and warn if the template disagrees."""
    if name == "auto":
        return _detect(catalogue, prober, traits)
    format = catalogue.find(name)
    if not traits.writes_calls:
        return Choice(format, "named")
    fit, best = _fit(format, prober), _best_fit(catalogue.tool_formats, prober)
    if fit and (fit.clean or not best or not best[0].clean):
        return Choice(_with_template_spelling(format, prober), "named")
    hint = f"{best[1].name} does" if best else f"it writes {_written_call(prober)!r}"
    return Choice(format, "named", f"the parser {name} does not read the calls that the template writes; {hint}")


def mentions(source: TemplateSource, pairs: Iterable[Pair | None]) -> bool:
    """Whether any of these markers occurs in the template's text or among the special tokens."""
    markers = [fill(marker).strip() for pair in pairs if pair for marker in pair.open + pair.close]
    return any(
        marker in source.text or marker in source.tool_text or marker in source.special for marker in markers if marker
    )


def detect_reasoning(format: Format, catalogue: Catalogue, source: TemplateSource) -> str:
    """Return the reasoning parser whose markers the template uses, or "auto" to keep the format's own markers."""
    if format.channels or mentions(source, format.reasoning):
        return "auto"
    others = (other for other in catalogue.formats if other.reasoning_names and not other.channels)
    shown = min(
        (other for other in others if mentions(source, other.reasoning)),
        key=lambda other: bool(other.call),
        default=None,
    )
    return shown.reasoning_names[0] if shown else "auto"


def with_shown_reasoning(format: Format, prober: Prober) -> Format:
    """Add the markers that the template puts around past reasoning, if the format cannot parse that reasoning."""
    if format.channels or deriving.parses_reasoning(format, prober):
        return format
    shown = replace(format, reasoning=deriving.derive_prose(prober).reasoning + format.reasoning)
    return shown if deriving.parses_reasoning(shown, prober) else format


def derived_format(template: Template) -> Format:
    """Derive a format from the template, even if a built-in format fits."""
    prober = Prober(template)
    if traits_of(prober, template.source.origin).writes_calls:
        if format := deriving.derive(prober):
            return format
        raise _underivable(prober)
    example = samples.example_in(prober.with_tool())
    if format := example and deriving.derive_from(example):
        return format
    raise SetupError(
        f"{template.source.origin}: the template writes no past calls, and its instructions show no example"
    )


def _underivable(prober: Prober) -> SetupError:
    return SetupError(
        f"{prober.source.origin}: no format reads the calls that this template writes, and none could be derived: "
        f"{_written_call(prober)!r}; describe them in a file for --format-file"
    )


def _detect(catalogue: Catalogue, prober: Prober, traits: Traits) -> Choice:
    """Try each kind of evidence in turn: past calls, markers in the instructions or the template, then an example."""
    written = _by_past_calls(catalogue, prober) if traits.writes_calls else None
    instructions, source = prober.with_tool(), prober.source
    if written and (written.format.group or written.format.channels or not written.format.call[0].unmarked):
        return written
    # A template may render past calls without a marker, although its instructions ask for one. The model follows the
    # instructions.
    if traits.lists_tools and (format := _named_in(instructions, catalogue.tool_formats, FALLBACK)):
        return Choice(format, "the template's instructions name this format's markers")
    if written:
        return written
    known = source.text + source.tool_text + "".join(source.special)
    format = None if traits.writes_calls else _named_in(known, catalogue.tool_formats, FALLBACK)
    if traits.lists_tools and format:
        return Choice(format, "the template writes no past calls, but names this format's markers")
    if traits.lists_tools and (choice := _by_example(catalogue, instructions)):
        return choice
    if traits.writes_calls:
        raise _underivable(prober)
    reason = "the template shows no call syntax, so the proxy explains this one"
    return Choice(catalogue.find(FALLBACK), reason, explained=False)


def _by_past_calls(catalogue: Catalogue, prober: Prober) -> Choice | None:
    """Choose the format by the template's past calls.

    A known format accepts more spellings than a derived one, so it wins unless it parses the probe less well.
    """
    fit, format = _best_fit(catalogue.tool_formats, prober) or (None, None)
    if not (fit and fit.clean and fit.exact) and (derived := deriving.derive(prober)):
        derived_fit = _fit(derived, prober)
        if not fit or (derived_fit and derived_fit[:2] > fit[:2]):
            return Choice(derived, _DERIVED)
    if not fit or not format or not fit.no_leading_text:
        return None
    return Choice(_with_template_spelling(format, prober), "it reads back the call that the template writes")


def _by_example(catalogue: Catalogue, instructions: str) -> Choice | None:
    """Choose the format by the example call in the template's instructions."""
    if not (example := samples.example_in(instructions)):
        return None
    if format := next(
        (known for known in _likely_formats(catalogue.tool_formats, example.text) if _parses_cleanly(known, example)),
        None,
    ):
        return Choice(format, "it reads the example in the template's instructions")
    derived = deriving.derive_from(example)
    return Choice(derived, _DERIVED) if derived else None


def _parses_cleanly(format: Format, sample: Sample) -> bool:
    answer = sample.parse_with(format)
    return sample.calls_match(answer) and not answer.repairs and not answer.content.strip()


def _likely_formats(formats: list[Format], text: str) -> Iterable[Format]:
    """Return only the formats whose openers are in the text, since compiling every format would take seconds."""
    likely = (format for format in formats if any(lead(marker) in text for call in format.call for marker in call.open))
    return (
        format for format in likely if not format.group or any(lead(marker) in text for marker in format.group.open)
    )


def _best_fit(formats: list[Format], prober: Prober) -> tuple[_Fit, Format] | None:
    fits = [
        (fit, format) for format in _likely_formats(formats, _written_call(prober)) if (fit := _fit(format, prober))
    ]
    return max(fits, key=lambda pair: pair[0], default=None)


def _written_call(prober: Prober) -> str:
    sample = call_sample(prober)
    return sample.text if sample else prober.tool_turn()


def _sample(prober: Prober, format: Format, call: probes.ProbeCall = probes.CALL) -> Sample | None:
    return call_sample(prober, [call], id=format.call_id or probes.ID)


def _fit(format: Format, prober: Prober) -> _Fit | None:
    """Rate how well the format parses the probe's call. Return None if it does not find that call."""
    sample = _sample(prober, format)
    if not sample:
        return None
    source = prober.source
    ends = (*control_tokens.answer_end_tokens(prober, format), *control_tokens.turn_end_tokens(prober, format))
    answer = sample.parse_with(replace(format, end=ends))
    if not sample.calls_match(answer):
        return None
    leftover = answer.content.strip()
    padded = _sample(prober, format, _PADDED_CALL) if format.argument else None
    exact = not padded or padded.calls_match(padded.parse_with(format))
    wrapped = 0 if not format.content else 1 if mentions(source, [format.content]) else -1
    canonical = write_calls(format, [probes.CALL]).strip() in sample.text
    evidence = {"example": 0, "template": 1, "fixtures": 1}[format.checked]
    rank = -len(answer.repairs), -len(leftover), wrapped, canonical + evidence, canonical
    no_leading_text = not leftover or leftover in sample.text.partition(probes.ARGUMENTS["second"])[2]
    return _Fit(not answer.repairs and not leftover, exact, no_leading_text, rank)


def _with_template_spelling(format: Format, prober: Prober) -> Format:
    """Put the template's spelling of the opener first, so that a forced call is spelled as the model expects."""
    sample = _sample(prober, format)
    # In channel formats, the template and the model write a call's header differently.
    if format.channels or not sample:
        return format
    for call in format.call:
        for opener in filter(str.strip, call.open):
            markers = Markers(open=[opener])
            if any(markers.match(sample.text, at, None, False) for at in range(len(sample.text))):
                first = replace(call, open=(opener, *(other for other in call.open if other != opener)))
                return replace(format, call=(first, *(other for other in format.call if other != call)))
    return format


def _named_in(text: str, formats: list[Format], favourite: str) -> Format | None:
    """Of the formats whose markers all occur in the text, return the one with the most markers.

    Ties are broken by exactly matching whitespace, and then in favour of the format named `favourite`.
    """

    def rank(format: Format) -> tuple[int, int, bool]:
        spelled = (marker for marker in _markers(format) if re.search(_exact_pattern(marker), text))
        exact = sum(len(marker) - len(marker.strip()) + 1 for marker in spelled) if format.argument else 0
        return len(_markers(format)), exact, format.name == favourite

    return max((format for format in formats if _is_named_in(text, format)), key=rank, default=None)


def _is_named_in(text: str, format: Format) -> bool:
    return all(lead(marker) and lead(marker) in text for marker in _markers(format))


def _markers(format: Format) -> list[str]:
    pairs = filter(None, (format.content, format.group, format.call[0], format.argument))
    return [marker for pair in pairs for marker in (pair.open[0], *pair.close[:1])]


def _exact_pattern(marker: str) -> str:
    return r"[^\n]+?".join(map(re.escape, HOLE.split(marker)[::2]))
