"""How a template shows an image, found by probing it."""

import re

from msgspec import Struct

from proxy.templates.probes import ANSWER, CALL, QUESTION, RESULT, Prober, calling, say, tool
from proxy.templates.template import Template
from proxy.templates.traits import traits_of

_WITH_IMAGE = {"content": [{"type": "text", "text": RESULT}, {"type": "image"}, {"type": "text", "text": ANSWER}]}
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class VisionSupport(Struct, frozen=True):
    types: frozenset[str]  # the media types that the engine decodes
    placeholder: str = ""  # empty if the template writes none
    in_results: bool = False  # an image may stand in a tool's result

    @property
    def tokens(self) -> tuple[str, ...]:
        """The placeholder's tokens, which must be guarded in a client's text."""
        return tuple(_TAG.findall(self.placeholder) or self.placeholder.split()[:1])


def vision_support(template: Template, types: frozenset[str]) -> VisionSupport:
    if template.remote:  # an engine refuses an image part that has no image, so it cannot be probed
        return VisionSupport(types)
    prober = Prober(template)
    writes_results = traits_of(prober, template.source.origin).writes_results  # else a result is a user's turn
    placeholder = _placeholder_in(prober.render(say("user", "") | _WITH_IMAGE))
    call, result = calling([CALL])
    in_result = _placeholder_in(prober.render(say("user", QUESTION), call, result | _WITH_IMAGE, tools=[tool()]))
    return VisionSupport(types, placeholder, not writes_results or (placeholder.strip() == in_result.strip() != ""))


def _placeholder_in(prompt: str) -> str:
    """What the template wrote for the image. Empty if it left the image out, or printed the list of parts."""
    written, found, _ = prompt.partition(RESULT)[2].partition(ANSWER)
    return written if found and written.strip(" \n\"'") and not re.search("[\"']type", written) else ""
