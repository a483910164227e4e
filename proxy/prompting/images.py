"""Checking a request's images, and getting them to their places in its prompt.

While the template renders, a number that no client can guess stands for each image. Then the template's own
placeholder replaces it. So history repair and the guard deal with text alone.
"""

import re

import pybase64
from msgspec.structs import replace

from proxy.core.chat import Attachment
from proxy.core.errors import RequestError
from proxy.core.pacing import checkpoint
from proxy.core.plan import Image
from proxy.templates.guard import JOINER, Guard, new_mark
from proxy.templates.vision import VisionSupport

MAX_IMAGES = 500
MAX_IMAGE_BYTES = 20 << 20

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF[\s\S]{4}WEBP"),
}
TYPES = frozenset(_SIGNATURES)
_LABELS = TYPES | {"image/jpg", "application/octet-stream", ""}
_SLOT = new_mark()  # the same in each request, so that a prompt can extend the last one
_LONGEST_TOKEN = 64


def read_image(attachment: Attachment) -> Image:
    """Takes the type from the first bytes, since clients label a JPEG as a PNG and some engines go by the label."""
    checkpoint()
    data = attachment.data or ""
    if "\n" in data:  # as the base64 command wraps it
        data = data.replace("\n", "").replace("\r", "")
    if len(data) * 3 // 4 - data[-2:].count("=") > MAX_IMAGE_BYTES:
        raise refusal(attachment, f"an image may have at most {MAX_IMAGE_BYTES >> 20} MiB", "image_too_large")
    try:
        content = pybase64.b64decode(data, validate=True)  # over twenty times as fast as the standard library's
    except ValueError:
        raise refusal(attachment, "the image is not valid base64", "invalid_image") from None
    media_type = next((name for name, signature in _SIGNATURES.items() if signature.match(content)), None)
    if not media_type or attachment.media_type.lower() not in _LABELS:
        raise refusal(attachment, "the image is not a PNG, JPEG, GIF or WebP file", "invalid_image")
    return Image(media_type, data)


def refusal(attachment: Attachment, problem: str, code: str) -> RequestError:
    return RequestError(f"{attachment.place}: {problem}", code=code, param=attachment.place)


class ImageSlots:
    """One request's images, each with a slot in the text."""

    def __init__(self, vision: VisionSupport) -> None:
        self.vision, self._images = vision, list[Image]()

    def __len__(self) -> int:
        return len(self._images)

    def add(self, image: Image) -> str:
        """Returns the text that stands for the image until `fill`."""
        self._images.append(image)
        return f"{_SLOT}{len(self._images) - 1:04}"

    def fill(self, prompt: str, guard: Guard) -> tuple[str, tuple[Image, ...]]:
        """The prompt with placeholders, and the images in its order. A template may move a message, or drop it."""
        placeholder, images = self.vision.placeholder, list[Image]()
        first, *rest = prompt.split(_SLOT) if self._images else [prompt]
        pieces, length = [first], len(first)
        for piece in rest:
            before, after = _separator(pieces[-1], placeholder, guard), _separator(placeholder, piece[4:], guard)
            start = length + len(before)
            images.append(replace(self._images[int(piece[:4])], start=start, end=start + len(placeholder)))
            pieces += before + placeholder + after, piece[4:]
            length += len(pieces[-2]) + len(pieces[-1])
        return "".join(pieces), tuple(images)


def _separator(left: str, right: str, guard: Guard) -> str:
    """A word joiner if the two texts would form a control token where they meet, and else nothing."""
    left, right = left[-_LONGEST_TOKEN:], right[:_LONGEST_TOKEN]
    return "" if guard.quote(left + right, ()) == guard.quote(left, ()) + guard.quote(right, ()) else JOINER
