"""Images and files in a history. A text file becomes its text, an image gets a slot if the model reads images, and
anything else becomes a note that says that it was left out.

Clients send their whole history each time, so refusing a screenshot in it would end the conversation for good.
Only a user who has just attached something is better served by an error.
"""

import base64
import itertools
import mimetypes
import re

import pybase64
from msgspec.structs import replace

from toolcall_proxy.core.chat import Attachment, Chat, Message
from toolcall_proxy.core.completion import Image
from toolcall_proxy.core.cpu_budget import checkpoint
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.templates.escaping import JOINER, TokenEscaper, new_mark
from toolcall_proxy.templates.traits import VisionSupport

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

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_NOUNS = {"image": "An image", "file": "A file", "audio": "A recording", "video": "A video"}
_IMAGE_FOLLOWS = "[The image is in the next user message.]"
_FROM_RESULTS = "The images of the tool results above, in their order:\n"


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

    def fill(self, prompt: str, escaper: TokenEscaper) -> tuple[str, tuple[Image, ...]]:
        """The prompt with placeholders, and the images in its order. A template may move a message, or drop it."""
        placeholder, images = self.vision.placeholder, list[Image]()
        first, *rest = prompt.split(_SLOT) if self._images else [prompt]
        pieces, length = [first], len(first)
        for piece in rest:
            before, after = _separator(pieces[-1], placeholder, escaper), _separator(placeholder, piece[4:], escaper)
            start = length + len(before)
            images.append(replace(self._images[int(piece[:4])], start=start, end=start + len(placeholder)))
            pieces += before + placeholder + after, piece[4:]
            length += len(pieces[-2]) + len(pieces[-1])
        return "".join(pieces), tuple(images)


def place_attachments(chat: Chat, slots: ImageSlots | None = None) -> Chat:
    """The chat with text alone in its messages. Without `slots`, the model reads no images."""
    if not any(message.attachments for message in chat.messages):
        return chat
    placer, messages = _Placer(chat, slots), list[Message]()
    for _, run in itertools.groupby(chat.messages, lambda message: message.role):
        messages += (placer.as_text(one) if one.attachments else one for one in run)
        if placer.moved:  # after the last result, since nothing may come between two
            messages.append(Message("user", _FROM_RESULTS + "".join(placer.moved)))
            placer.moved.clear()
    return replace(chat, messages=messages)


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


def _separator(left: str, right: str, escaper: TokenEscaper) -> str:
    """A word joiner if the two texts would form a control token where they meet, and else nothing."""
    left, right = left[-_LONGEST_TOKEN:], right[:_LONGEST_TOKEN]
    return "" if escaper.quote(left + right, ()) == escaper.quote(left, ()) + escaper.quote(right, ()) else JOINER


class _Unreadable(Exception):
    """Says why the model cannot read an attachment."""


class _Placer:
    def __init__(self, chat: Chat, slots: ImageSlots | None) -> None:
        self._slots, self._agent_mode = slots, chat.agent_mode
        self._question = None if chat.agent_mode else _unanswered(chat)
        self.moved: list[str] = []  # images of results, which the template takes only from a user

    def as_text(self, message: Message) -> Message:
        starts = [0, *(one.offset for one in message.attachments)]
        texts = [message.content[start:end] for start, end in itertools.pairwise([*starts, len(message.content)])]
        pieces = texts[:1]
        for attachment, after in zip(message.attachments, texts[1:], strict=True):
            try:
                text = self._image(attachment, message) if attachment.kind == "image" else _text_in(attachment)
            except _Unreadable as why:
                if message is self._question:
                    problem = f"the model cannot read this {attachment.kind}; {why}"
                    raise refusal(attachment, problem, "unsupported_content") from None
                text = _note(attachment)
            else:
                if attachment.kind == "image" and text != _IMAGE_FOLLOWS:  # templates put no newlines round an image
                    pieces[-1], after = pieces[-1].removesuffix("\n"), after.removeprefix("\n")
            pieces += text, after
        return replace(message, content="".join(pieces), attachments=())

    def _image(self, attachment: Attachment, message: Message) -> str:
        slots = self._slots
        if slots is None:
            raise _Unreadable("only text is supported")
        if attachment.data is None:
            raise _Unreadable("the proxy fetches no image, so send it as base64")
        if message.role not in ("user", "tool"):
            raise _Unreadable("only users and tools can show one")
        if len(slots) == MAX_IMAGES:
            raise refusal(attachment, f"a request may have at most {MAX_IMAGES} images", "too_many_images")
        try:
            image = read_image(attachment)
        except RequestError as error:
            if self._agent_mode:  # no one is there to take it out of the history
                raise _Unreadable from error
            raise
        if image.media_type not in slots.vision.types:
            raise _Unreadable(f"the backend does not decode {image.media_type}")
        if message.role == "user" or slots.vision.in_results:
            return slots.add(image)
        self.moved.append(slots.add(image))
        return _IMAGE_FOLLOWS


def _unanswered(chat: Chat) -> Message | None:
    """The user's last message, unless the assistant has had a turn since."""
    history = chat.messages[:-1] if chat.continue_final_message else chat.messages
    last = next((message for message in reversed(history) if message.role in ("user", "assistant")), None)
    return last if last and last.role == "user" else None


def _text_in(file: Attachment) -> str:
    if file.kind == "file" and file.data is None:
        raise _Unreadable("the proxy fetches no file")
    media_type = file.media_type or mimetypes.guess_type(f"file{file.name[-16:]}")[0] or ""
    if file.kind != "file" or not media_type.startswith(_TEXT_TYPES):
        raise _Unreadable("only text is supported")
    try:
        text = base64.b64decode("".join((file.data or "").split()), validate=True).decode()
    except ValueError:
        raise _Unreadable("only text is supported") from None
    return f"File: {file.name}\n{text}" if file.name else text


def _note(attachment: Attachment) -> str:
    name = f" ({attachment.name})" if attachment.name else ""
    return f"[{_NOUNS[attachment.kind]}{name} was left out here, because you cannot read it. Do not guess its content.]"
