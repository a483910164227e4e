"""How a template shows an image, and getting a request's images to their places in its prompt.

While the template renders, a number that no client can guess stands for each image. Then the template's own
placeholder takes its place. So history repair and the guard deal with text alone.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.plan import Image
from proxy.templates.guard import JOINER, Guard, new_mark
from proxy.templates.probes import ANSWER, CALL, QUESTION, RESULT, Prober, calling, say, tool
from proxy.templates.template import Template
from proxy.templates.traits import traits_of

_SHOWING = {"content": [{"type": "text", "text": RESULT}, {"type": "image"}, {"type": "text", "text": ANSWER}]}
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_NUMBER = new_mark()  # the same in each request, so that a prompt can grow from the last one
_SEAM = 64  # characters; no token is longer


class VisionSupport(Struct, frozen=True):
    types: frozenset[str]  # the media types that the engine decodes
    placeholder: str = ""  # empty if the template writes none
    in_results: bool = False  # an image may stand in a tool's result

    @property
    def tokens(self) -> tuple[str, ...]:
        """Those of the placeholder, which a client's text must not spell."""
        return tuple(_TAG.findall(self.placeholder) or self.placeholder.split()[:1])


def vision_support(template: Template, types: frozenset[str]) -> VisionSupport:
    if template.remote:  # engines take image parts only with their pictures
        return VisionSupport(types)
    prober = Prober(template)
    writes_results = traits_of(prober, template.source.origin).writes_results  # else a result is a user's turn
    placeholder = _between(prober.render(say("user", "") | _SHOWING))
    call, result = calling([CALL])
    in_result = _between(prober.render(say("user", QUESTION), call, result | _SHOWING, tools=[tool()]))
    return VisionSupport(types, placeholder, not writes_results or (placeholder.strip() == in_result.strip() != ""))


def _between(prompt: str) -> str:
    """What was written for the image. A template that knows no parts prints the list, or leaves the image out."""
    written, found, _ = prompt.partition(RESULT)[2].partition(ANSWER)
    return written if found and written.strip(" \n\"'") and not re.search("[\"']type", written) else ""


class ImageSlots:
    """One request's images."""

    def __init__(self, sight: VisionSupport) -> None:
        self.sight, self._images = sight, list[Image]()

    def __len__(self) -> int:
        return len(self._images)

    def add(self, image: Image) -> str:
        """The text that stands for it until `hang`."""
        self._images.append(image)
        return f"{_NUMBER}{len(self._images) - 1:04}"

    def fill(self, prompt: str, guard: Guard) -> tuple[str, tuple[Image, ...]]:
        """The prompt with placeholders, and the images in its order. A template may move a message, or drop it."""
        placeholder, images = self.sight.placeholder, list[Image]()
        first, *rest = prompt.split(_NUMBER) if self._images else [prompt]
        pieces, length = [first], len(first)
        for piece in rest:
            before, after = _seam(pieces[-1], placeholder, guard), _seam(placeholder, piece[4:], guard)
            start = length + len(before)
            images.append(replace(self._images[int(piece[:4])], start=start, end=start + len(placeholder)))
            pieces += before + placeholder + after, piece[4:]
            length += len(pieces[-2]) + len(pieces[-1])
        return "".join(pieces), tuple(images)


def _seam(left: str, right: str, guard: Guard) -> str:
    """A placeholder may begin with the bracket that a client's text lacks to be a token."""
    left, right = left[-_SEAM:], right[:_SEAM]
    return "" if guard.quote(left + right, ()) == guard.quote(left, ()) + guard.quote(right, ()) else JOINER
