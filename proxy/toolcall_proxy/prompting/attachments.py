"""Turns the images and files in a history into text, and places each image in the rendered prompt.

A text file becomes its text. An image gets a slot if the model supports images. Anything else becomes a note which says
that it was left out. Clients send their entire history with each request, so rejecting an old screenshot would end the
conversation for good. Only a user who has just attached something gets an error instead of the note.

A slot is a number that no client can guess. It stands for the image while the template renders, and is then replaced by
the template's image placeholder. History repair and escaping therefore deal only with text.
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
_ACCEPTED_MEDIA_TYPES = TYPES | {"image/jpg", "application/octet-stream", ""}
_SLOT = new_mark()  # This is the same for every request, so that a prompt can extend the previous one.
_LONGEST_TOKEN = 64

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_NOUNS = {"image": "An image", "file": "A file", "audio": "A recording", "video": "A video"}
_IMAGE_FOLLOWS = "[The image is in the next user message.]"
_FROM_RESULTS = "The images of the tool results above, in their order:\n"


class ImageSlots:
    """One request's images, each of which has a slot in the text."""

    def __init__(self, vision: VisionSupport) -> None:
        self.vision, self._images = vision, list[Image]()

    def __len__(self) -> int:
        return len(self._images)

    def add(self, image: Image) -> str:
        """Return the image's slot: the text that stands for the image until `fill` is called."""
        self._images.append(image)
        return f"{_SLOT}{len(self._images) - 1:04}"

    def fill(self, prompt: str, escaper: TokenEscaper) -> tuple[str, tuple[Image, ...]]:
        """Replace each slot by the placeholder, and return the prompt with its images.

        The images are in the order of the prompt, because a template may move a message or drop it.
        """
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
    """Return the chat with only text in its messages. Pass no `slots` if the model does not support images."""
    if not any(message.attachments for message in chat.messages):
        return chat
    placer, messages = _Placer(chat, slots), list[Message]()
    for _, run in itertools.groupby(chat.messages, lambda message: message.role):
        messages += (placer.as_text(message) if message.attachments else message for message in run)
        if placer.moved:  # The images follow the last result, because no message may come between two results.
            messages.append(Message("user", _FROM_RESULTS + "".join(placer.moved)))
            placer.moved.clear()
    return replace(chat, messages=messages)


def _read_image(attachment: Attachment) -> Image:
    """Validate an image.

    Its type is taken from its first bytes, because clients mislabel JPEG files as PNG, and some engines trust the
    label.
    """
    checkpoint()
    data = attachment.data or ""
    if "\n" in data:  # The base64 command wraps its output in lines.
        data = data.replace("\n", "").replace("\r", "")
    if len(data) * 3 // 4 - data[-2:].count("=") > MAX_IMAGE_BYTES:
        raise _attachment_error(attachment, f"an image may have at most {MAX_IMAGE_BYTES >> 20} MiB", "image_too_large")
    try:
        # pybase64 is over twenty times as fast as the standard library.
        content = pybase64.b64decode(data, validate=True)
    except ValueError:
        raise _attachment_error(attachment, "the image is not valid base64", "invalid_image") from None
    media_type = next((name for name, signature in _SIGNATURES.items() if signature.match(content)), None)
    if not media_type or attachment.media_type.lower() not in _ACCEPTED_MEDIA_TYPES:
        raise _attachment_error(attachment, "the image is not a PNG, JPEG, GIF or WebP file", "invalid_image")
    return Image(media_type, data)


def _attachment_error(attachment: Attachment, problem: str, code: str) -> RequestError:
    return RequestError(f"{attachment.place}: {problem}", code=code, param=attachment.place)


def _separator(left: str, right: str, escaper: TokenEscaper) -> str:
    """Return a word joiner if the two texts would form a control token where they meet, and else an empty string."""
    left, right = left[-_LONGEST_TOKEN:], right[:_LONGEST_TOKEN]
    return "" if escaper.quote(left + right, ()) == escaper.quote(left, ()) + escaper.quote(right, ()) else JOINER


class _Unreadable(Exception):
    """The model cannot read an attachment. The message gives the reason."""


class _Placer:
    """Replaces the attachments of one chat's messages by text, slots or notes."""

    def __init__(self, chat: Chat, slots: ImageSlots | None) -> None:
        self._slots, self._agent_mode = slots, chat.agent_mode
        self._question = None if chat.agent_mode else _unanswered(chat)
        # These are the slots of images from tool results, if the template accepts images only in user messages.
        self.moved: list[str] = []

    def as_text(self, message: Message) -> Message:
        starts = [0, *(attachment.offset for attachment in message.attachments)]
        texts = [message.content[start:end] for start, end in itertools.pairwise([*starts, len(message.content)])]
        pieces = texts[:1]
        for attachment, after in zip(message.attachments, texts[1:], strict=True):
            try:
                text = self._image(attachment, message) if attachment.kind == "image" else _text_in(attachment)
            except _Unreadable as reason:
                if message is self._question:
                    problem = f"the model cannot read this {attachment.kind}; {reason}"
                    raise _attachment_error(attachment, problem, "unsupported_content") from None
                text = _note(attachment)
            else:
                # Templates put no newlines around an image, so remove those that joined the message's parts.
                if attachment.kind == "image" and text != _IMAGE_FOLLOWS:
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
            raise _attachment_error(attachment, f"a request may have at most {MAX_IMAGES} images", "too_many_images")
        try:
            image = _read_image(attachment)
        except RequestError as error:
            if self._agent_mode:  # An unattended agent cannot remove the bad image from its history.
                raise _Unreadable from error
            raise
        if image.media_type not in slots.vision.types:
            raise _Unreadable(f"the backend does not decode {image.media_type}")
        if message.role == "user" or slots.vision.in_results:
            return slots.add(image)
        self.moved.append(slots.add(image))
        return _IMAGE_FOLLOWS


def _unanswered(chat: Chat) -> Message | None:
    """Return the last user message, unless an assistant message follows it."""
    history = chat.messages[:-1] if chat.continue_final_message else chat.messages
    last = next((message for message in reversed(history) if message.role in ("user", "assistant")), None)
    return last if last and last.role == "user" else None


def _text_in(file: Attachment) -> str:
    """Return the text of a text file, after its name. Raise _Unreadable for any other attachment."""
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
