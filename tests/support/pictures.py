"""Images, and how each API carries one."""

import base64
import struct
import zlib

from tests.support import templates

APIS = "chat", "responses", "messages"
_PARTS = "{% for part in m.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}"
# This template accepts an image in any message.
VISION_TEMPLATE = "{{ bos_token }}" + templates.TOOLS.replace(
    "{{ m.content }}", "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
)


def square(red, green, blue, side=64):
    """A PNG file of one colour, as base64."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), (b"\0" + bytes([red, green, blue]) * side) * side
    file = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return base64.b64encode(file).decode()


RED, BLUE = square(255, 0, 0), square(0, 0, 255)


def image(data=RED, api="chat", media_type="image/png"):
    url = f"data:{media_type};base64,{data}"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}},
    }[api]


def text(words, api="chat"):
    return {"type": "input_text" if api == "responses" else "text", "text": words}
