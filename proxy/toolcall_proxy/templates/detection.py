"""Finding a template's format: render a call through it, and see which format reads that call back."""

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
# Tells apart the formats that differ only in how they trim a value.
_PADDED_CALL: probes.ProbeCall = probes.TOOL, {"first": "\n ProbeValue \n", "second": "007"}
_DERIVED = "no built-in format fits, so this one was derived from the template; `formats --derive` prints it"


class Choice(NamedTuple):
    format: Format
    reason: str
    warning: str = ""
    explained: bool = True  # the model knows this syntax, from its training or from the template's instructions


class _Fit(NamedTuple):
    """How well a format reads the probe's call. A greater value is a better fit."""

    clean: bool  # with no repair, and no text left over
    exact: bool  # no value is changed
    whole: bool  # no text is left before the call, which would reach the client with every one
    rank: tuple[int, ...]


def choose_format(name: str, catalogue: Catalogue, prober: Prober, traits: Traits) -> Choice:
    if name == "auto":
        return _detect(catalogue, prober, traits)
    format = catalogue.find(name)
    if not traits.writes_calls:
        return Choice(format, "named")
    fit, best = _fit(format, prober), _best(catalogue.tool_formats, prober)
    if fit and (fit.clean or not best or not best[0].clean):
        return Choice(_as_written(format, prober), "named")
    hint = f"{best[1].name} does" if best else f"it writes {_written_call(prober)!r}"
    return Choice(format, "named", f"the parser {name} does not read the calls that the template writes; {hint}")


def mentions(source: TemplateSource, pairs: Iterable[Pair | None]) -> bool:
    """Whether the template or its tokenizer knows one of these markers."""
    markers = [fill(marker).strip() for pair in pairs if pair for marker in pair.open + pair.close]
    return any(
        marker in source.text or marker in source.tool_text or marker in source.special for marker in markers if marker
    )


def detect_reasoning(format: Format, catalogue: Catalogue, source: TemplateSource) -> str:
    """The name of the reasoning markers that the template shows, if they are not the format's own. Else auto."""
    if format.channels or mentions(source, format.reasoning):
        return "auto"
    others = (one for one in catalogue.formats if one.reasoning_names and not one.channels)
    shown = min(
        (one for one in others if mentions(source, one.reasoning)), key=lambda one: bool(one.call), default=None
    )
    return shown.reasoning_names[0] if shown else "auto"


def with_shown_reasoning(format: Format, prober: Prober) -> Format:
    """The format with the markers that the template puts around past reasoning, if its own do not read them."""
    if format.channels or deriving.reads_thought(format, prober):
        return format
    shown = replace(format, reasoning=deriving.derive_prose(prober).reasoning + format.reasoning)
    return shown if deriving.reads_thought(shown, prober) else format


def derived_format(template: Template) -> Format:
    """The format that the template implies, whether or not a known one fits."""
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
    written = _by_past_calls(catalogue, prober) if traits.writes_calls else None
    instructions, source = prober.with_tool(), prober.source
    if written and (written.format.group or written.format.channels or not written.format.call[0].unmarked):
        return written
    # A template that writes past calls with no marker may still ask for one, and the model follows that.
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
    """A known format has more spellings than a derived one, so it wins unless it reads the template worse."""
    fit, format = _best(catalogue.tool_formats, prober) or (None, None)
    if not (fit and fit.clean and fit.exact) and (derived := deriving.derive(prober)):
        own = _fit(derived, prober)
        if not fit or (own and own[:2] > fit[:2]):
            return Choice(derived, _DERIVED)
    if not fit or not format or not fit.whole:
        return None
    return Choice(_as_written(format, prober), "it reads back the call that the template writes")


def _by_example(catalogue: Catalogue, instructions: str) -> Choice | None:
    if not (example := samples.example_in(instructions)):
        return None
    if format := next((one for one in _likely(catalogue.tool_formats, example.text) if _reads(one, example)), None):
        return Choice(format, "it reads the example in the template's instructions")
    derived = deriving.derive_from(example)
    return Choice(derived, _DERIVED) if derived else None


def _reads(format: Format, sample: Sample) -> bool:
    answer = sample.read_by(format)
    return sample.has_calls_of(answer) and not answer.repairs and not answer.content.strip()


def _likely(formats: list[Format], text: str) -> Iterable[Format]:
    """The formats whose openers are in the text. Compiling every format's markers would take seconds."""
    likely = (one for one in formats if any(lead(marker) in text for call in one.call for marker in call.open))
    return (one for one in likely if not one.group or any(lead(marker) in text for marker in one.group.open))


def _best(formats: list[Format], prober: Prober) -> tuple[_Fit, Format] | None:
    fits = [(fit, format) for format in _likely(formats, _written_call(prober)) if (fit := _fit(format, prober))]
    return max(fits, key=lambda pair: pair[0], default=None)


def _written_call(prober: Prober) -> str:
    sample = call_sample(prober)
    return sample.text if sample else prober.tool_turn()


def _sample(prober: Prober, format: Format, call: probes.ProbeCall = probes.CALL) -> Sample | None:
    return call_sample(prober, [call], id=format.call_id or probes.ID)


def _fit(format: Format, prober: Prober) -> _Fit | None:
    """None unless the format reads the probe's call."""
    sample = _sample(prober, format)
    if not sample or not sample.has_calls_of(sample.read_by(format)):
        return None
    source = prober.source
    ends = (*control_tokens.answer_end_tokens(prober, format), *control_tokens.turn_end_tokens(prober, format))
    answer = sample.read_by(replace(format, end=ends))
    left = answer.content.strip()
    padded = _sample(prober, format, _PADDED_CALL) if format.argument else None
    exact = not padded or padded.has_calls_of(padded.read_by(format))
    wrapped = 0 if not format.content else 1 if mentions(source, [format.content]) else -1
    canonical = write_calls(format, [probes.CALL]).strip() in sample.text
    evidence = {"example": 0, "template": 1, "fixtures": 1}[format.checked]
    rank = -len(answer.repairs), -len(left), wrapped, canonical + evidence, canonical
    whole = not left or left in sample.text.partition(probes.ARGUMENTS["second"])[2]
    return _Fit(not answer.repairs and not left, exact, whole, rank)


def _as_written(format: Format, prober: Prober) -> Format:
    """The format with this template's spelling first, so that forced calls are ones that the model knows."""
    sample = _sample(prober, format)
    if format.channels or not sample:  # in channel formats, templates write a call's header differently from models
        return format
    for call in format.call:
        for opener in filter(str.strip, call.open):
            markers = Markers(open=[opener])
            if any(markers.match(sample.text, at, None, False) for at in range(len(sample.text))):
                first = replace(call, open=(opener, *(other for other in call.open if other != opener)))
                return replace(format, call=(first, *(other for other in format.call if other != call)))
    return format


def _named_in(text: str, formats: list[Format], favourite: str) -> Format | None:
    """Of the formats whose markers are all in the text, the one with the most. Exact whitespace breaks ties."""

    def rank(format: Format) -> tuple[int, int, bool]:
        spelled = (marker for marker in _markers(format) if re.search(_exactly(marker), text))
        exact = sum(len(marker) - len(marker.strip()) + 1 for marker in spelled) if format.argument else 0
        return len(_markers(format)), exact, format.name == favourite

    return max((format for format in formats if _is_named_in(text, format)), key=rank, default=None)


def _is_named_in(text: str, format: Format) -> bool:
    return all(lead(marker) and lead(marker) in text for marker in _markers(format))


def _markers(format: Format) -> list[str]:
    pairs = filter(None, (format.content, format.group, format.call[0], format.argument))
    return [marker for pair in pairs for marker in (pair.open[0], *pair.close[:1])]


def _exactly(marker: str) -> str:
    return r"[^\n]+?".join(map(re.escape, HOLE.split(marker)[::2]))
