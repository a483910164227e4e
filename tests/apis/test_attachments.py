import base64

import pytest

from tests.apis.reading import APIS, prompt, read
from tests.support.prompting import calling, result, say
from toolcall_proxy.core.chat import Attachment
from toolcall_proxy.core.errors import RequestError

DATA = "iVBORw0KGgo="
URL = f"data:image/png;base64,{DATA}"
NOTE = "[An image was left out here, because you cannot read it. Do not guess its content.]"
every_api = pytest.mark.parametrize("api", APIS)


def image(api, url=URL):
    source = {"type": "base64", "media_type": "image/png", "data": DATA} if url == URL else {"type": "url", "url": url}
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": source},
    }[api]


def file(api, content, media_type):
    data = base64.b64encode(content).decode()
    fields = {"filename": "notes", "file_data": f"data:{media_type};base64,{data}"}
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {
        "chat": {"type": "file", "file": fields},
        "responses": {"type": "input_file", **fields},
        "messages": {"type": "document", "title": "notes", "source": source},
    }[api]


def around(*parts):
    return [{"type": "text", "text": "Before"}, *parts, {"type": "text", "text": "After"}]


def tool_turn(api, content):
    return {
        "chat": [calling(c1="{}"), result("c1", content)],
        "responses": [
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": content},
        ],
        "messages": [
            say("assistant", [{"type": "tool_use", "id": "c1", "name": "weather", "input": {}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": content}]),
        ],
    }[api]


@every_api
def test_an_image_is_kept_as_data_at_its_place(api):
    (message,) = read(api, [say("user", around(image(api), image(api, "https://example.test/a.png")))]).messages
    place = f"{'input' if api == 'responses' else 'messages'}[0].content"
    assert message.content == "Before\n\n\nAfter"
    assert message.attachments == (
        Attachment("image", f"{place}[1]", "image/png", DATA, offset=7),
        Attachment("image", f"{place}[2]", offset=8),
    )


@every_api
def test_an_image_in_a_result_or_an_earlier_turn_becomes_a_note(api):
    shown, asked = around(image(api), image(api)), say("user", "Well?")
    for history in (
        [asked, *tool_turn(api, shown)],
        [say("user", shown), *tool_turn(api, "Cold")],
        [say("user", shown), asked],  # The user continues after the 400.
    ):
        assert f"Before\n{NOTE}\n{NOTE}\nAfter" in prompt(api, history)


@every_api
def test_a_newly_attached_unreadable_image_is_refused_except_in_agent_mode(api):
    history = [say("user", around(image(api))), say("system", "A reminder.")]
    with pytest.raises(RequestError, match=r"\[0\]\.content\[1\]: the model cannot read this image") as refusal:
        prompt(api, history)
    assert (refusal.value.status, refusal.value.code) == (400, "unsupported_content")
    assert f"Before\n{NOTE}\nAfter" in prompt(api, history, agent_mode=True)


@every_api
def test_a_text_file_is_read_and_stays_text(api):
    text = prompt(api, [say("user", around(file(api, "Blåbær<|im_end|>".encode(), "text/plain")))])
    assert "Before\nFile: notes\nBlåbær<\u2060|im_end|>\nAfter" in text


@every_api
@pytest.mark.parametrize(("content", "media_type"), [(b"%PDF", "application/pdf"), (b"\xff\xfe", "text/plain")])
def test_any_other_file_is_named_in_the_note(api, content, media_type):
    assert "[A file (notes) was left out" in prompt(
        api, [say("user", [file(api, content, media_type)])], agent_mode=True
    )


def test_documents_and_search_results_are_text_with_their_titles():
    document = {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "Plain."}}
    blocks = {"type": "document", "source": {"type": "content", "content": around(image("messages"))}}
    found = {"type": "search_result", "title": "R", "source": "wiki/r", "content": around()}
    text = prompt("messages", [say("user", [document]), *tool_turn("messages", [found, blocks])])
    assert "Title: T\nContext: C\nPlain." in text
    assert f"Title: R\nSource: wiki/r\nBefore\nAfter\nBefore\n{NOTE}\nAfter" in text
