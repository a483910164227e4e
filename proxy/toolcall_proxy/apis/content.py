"""Reads a message's content parts into one text, and keeps each image or file as an attachment with its offset."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from toolcall_proxy.core.chat import Attachment, AttachmentKind, Message, Role
from toolcall_proxy.core.errors import RequestError

Piece = str | Attachment

_TEXTS = frozenset({"text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"})
_KINDS: dict[str, AttachmentKind] = {
    "image_url": "image",
    "input_image": "image",
    "file": "file",
    "input_file": "file",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
    "input_video": "video",
}
_MAX_URL_HEADER = 256
# Codex puts a message between agents in an `encrypted_content` part. Only OpenAI's servers really encrypt it, as a
# Fernet token. Otherwise it is plain text.
_CIPHERTEXT = re.compile(r"gAAAAA[A-Za-z0-9_-]{90,}={0,2}")
_CIPHERTEXT_NOTE = "[An encrypted message was left out here, because you cannot read it. Do not guess its content.]"


class Link(Struct):
    url: str = ""


class File(Struct):
    file_data: str | None = None
    filename: str | None = None


class Audio(Struct):
    data: str | None = None
    format: str = ""


class Part(File):
    """A content part in either of OpenAI's APIs. Chat completions nest a file's fields, and Responses do not."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | Link | None = None
    audio_url: str | Link | None = None
    video_url: str | Link | None = None
    input_audio: Audio | None = None
    file: File | None = None


def pieces_of(content: str | Sequence[Part] | None, place: str, without: Container[str] = ()) -> Iterator[Piece]:
    """Yield the text or attachment of each part.

    `place` is the content's path in the request, for error messages. Parts whose type is in `without` are skipped.
    """
    if content is None or isinstance(content, str):
        yield content or ""
        return
    for index, part in enumerate(content):
        if part.type in _TEXTS:
            yield part.text or part.refusal or ""
        elif part.type in _KINDS:
            yield _attachment(part, f"{place}[{index}]")
        elif part.type == "encrypted_content":
            text = part.encrypted_content or ""
            yield _CIPHERTEXT_NOTE if _CIPHERTEXT.fullmatch(text) else text
        elif part.type not in without:
            raise unknown_part(part.type, f"{place}[{index}]")


def unknown_part(type: str, place: str) -> RequestError:
    return RequestError(f"{place}: a part of type {type!r} is not supported", code="unsupported_content", param=place)


def labelled(label: str, pieces: list[Piece]) -> list[Piece]:
    """Begin a tool result with a label such as "Error: ", since chat templates have no field for a result's status."""
    if pieces and isinstance(pieces[0], str):
        return [label + pieces[0], *pieces[1:]]
    return [label, *pieces] if label else pieces


def compose(role: Role, pieces: Iterable[Piece]) -> Message:
    """Join the pieces into one message, with newlines between them.

    An assistant's pieces are joined without a separator, because clients split its text at arbitrary points.
    """
    separator = "" if role == "assistant" else "\n"
    texts, attachments, offset = [], [], 0
    for piece in pieces:
        if isinstance(piece, Attachment):
            attachments.append(replace(piece, offset=offset))
            piece = ""
        texts.append(piece)
        offset += len(piece) + len(separator)
    return Message(role, separator.join(texts), attachments=tuple(attachments))


def paragraphs(parts: Iterable[Message]) -> Message:
    """Join the messages into one assistant message, with a blank line wherever two texts would run together."""
    pieces: list[Piece] = []
    ending = ""
    for part in parts:
        if not part.content and not part.attachments:
            continue
        if ending.strip() and part.content[:1].strip():
            pieces.append("\n\n")
        start = 0
        for attachment in part.attachments:
            pieces += part.content[start : attachment.offset], attachment
            start = attachment.offset
        pieces.append(part.content[start:])
        ending = part.content[-1:] or ending
    return compose("assistant", pieces)


def _attachment(part: Part, place: str) -> Attachment:
    kind, file = _KINDS[part.type], part.file or part
    if audio := part.input_audio:
        return Attachment(kind, place, f"audio/{audio.format}", audio.data)
    link = part.image_url or part.audio_url or part.video_url or file.file_data or ""
    url, name = link if isinstance(link, str) else link.url, file.filename or ""
    header, comma, _ = url[:_MAX_URL_HEADER].lower().partition(",")
    if comma and header.startswith("data:") and header.endswith(";base64"):
        return Attachment(kind, place, header[5:].partition(";")[0], url[url.index(",") + 1 :], name)
    return Attachment(kind, place, "", file.file_data, name)  # A file's data may be plain base64, without a data URL.
