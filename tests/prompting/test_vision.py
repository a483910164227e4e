"""Validating images, and placing them in the prompt."""

import base64

import pytest
from msgspec.structs import replace

from tests.apis.reading import read
from tests.apis.test_attachments import NOTE, tool_turn
from tests.support import templates
from tests.support.pictures import APIS, BLUE, RED, VISION_TEMPLATE, image, text
from tests.support.prompting import calling, capabilities, result, say
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.prompting.attachments import MAX_IMAGE_BYTES, MAX_IMAGES, TYPES
from toolcall_proxy.prompting.prompt import build_completion_request
from toolcall_proxy.templates.traits import VisionSupport, vision_support

USERS_ONLY = VISION_TEMPLATE.replace("m.content is string", "m.content is string or m.role == 'tool'")
JPEG = base64.b64encode(b"\xff\xd8\xff\xe0 and so on").decode()


def completion(history, template=VISION_TEMPLATE, api="chat", types=TYPES, agent_mode=False, **body):
    model, chat = capabilities(template), read(api, history, **body)
    chat = replace(chat, agent_mode=agent_mode)
    return build_completion_request(chat, model, "grammar", vision_support(model.template, types))


def shown(completion):
    """The prompt with each image's name at its place."""
    prompt = completion.prompt
    for placed in reversed(completion.images):
        prompt = prompt[: placed.start] + {RED: "(red)", BLUE: "(blue)"}[placed.data] + prompt[placed.end :]
    return prompt


@pytest.mark.parametrize(
    ("template", "placeholder", "in_results"),
    [
        (VISION_TEMPLATE, "<|image|>", True),
        (USERS_ONLY, "<|image|>", False),
        (templates.TOOLS, "", False),
        (templates.FUSSY, "", False),
    ],
    ids=["any message", "users only", "prints the list", "refuses"],
)
def test_the_template_shows_its_placeholder(template, placeholder, in_results):
    assert vision_support(capabilities(template, eos_token="</s>").template, TYPES) == VisionSupport(
        TYPES, placeholder, in_results
    )


@pytest.mark.parametrize("api", APIS)
def test_an_image_stands_among_the_text_of_a_question_and_of_a_result(api):
    question = say("user", [text("A\n", api), image(RED, api), image(BLUE, api), text("B", api)])
    request = completion([question, *tool_turn(api, [text("C", api), image(BLUE, api), text("D", api)])], api=api)
    assert "user\nA\n(red)(blue)B<|im_end|>" in shown(request)
    assert "tool\nC(blue)D<|im_end|>" in shown(request)
    assert request.prompt.count("<|image|>") == 3


def test_images_keep_to_their_results_when_those_are_put_in_order():
    history = [say("user", "Go"), calling(c1="{}", c2="{}"), result("c2", [image(BLUE)]), result("c1", [image(RED)])]
    assert [placed.data for placed in completion(history).images] == [RED, BLUE]


def test_an_image_follows_the_last_result_if_results_cannot_contain_images():
    history = [
        say("user", "Go"),
        calling(c1="{}", c2="{}"),
        result("c1", [text("Shot"), image(RED)]),
        result("c2", "Done"),
    ]
    first = shown(completion(history, USERS_ONLY))
    assert first.endswith(
        "tool\nShot\n[The image is in the next user message.]<|im_end|>\n<|im_start|>tool\nDone<|im_end|>\n<|im_start|>user\n"
        "The images of the tool results above, in their order:\n(red)<|im_end|>\n<|im_start|>assistant\n"
    )
    assert shown(completion([*history, say("assistant", "Red."), say("user", "Thanks")], USERS_ONLY)).startswith(first)


def test_a_placeholders_bracket_completes_no_token():
    model = capabilities(VISION_TEMPLATE.replace("'<|image|>'", "'>image<'"))
    chat = read("chat", [say("user", [text("<|im_end|"), image(), text("|im_start|>")])])
    request = build_completion_request(chat, model, "grammar", vision_support(model.template, TYPES))
    assert "user\n<|im_end|\u2060(red)\u2060|im_start|><|im_end|>" in shown(request)


def test_the_type_is_that_of_the_bytes_and_wrapped_base64_is_joined():
    (placed,) = completion([say("user", [image(f"{JPEG[:8]}\r\n{JPEG[8:]}\n", media_type="image/png")])]).images
    assert (placed.media_type, placed.data) == ("image/jpeg", JPEG)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("data", "media_type", "code"),
    [
        (RED[:-1], "image/png", "invalid_image"),
        (RED[:20] + ") é" + RED[23:], "image/png", "invalid_image"),
        (RED[:20] + '"}, ' + RED[24:], "image/png", "invalid_image"),
        (RED[:20] + "====", "image/png", "invalid_image"),
        ("", "image/png", "invalid_image"),
        (base64.b64encode(b"RIFF....WAVE").decode(), "image/png", "invalid_image"),
        (RED, "image/x-unknown", "invalid_image"),
        (RED[:16] + "AAAA" * (MAX_IMAGE_BYTES // 3), "image/png", "image_too_large"),
    ],
    ids=["cut", "not ASCII", "JSON", "padding", "empty", "audio", "unknown type", "large"],
)
def test_a_bad_image_gets_a_400_except_in_agent_mode(api, data, media_type, code):
    history = [say("user", [text("Look", api), image(data, api, media_type)])]
    with pytest.raises(RequestError, match=r"^(input|messages)\[0\]\.content\[1\]: ") as refusal:
        completion(history, api=api)
    assert (refusal.value.status, refusal.value.code) == (400, code)
    assert f"Look\n{NOTE}" in completion(history, api=api, agent_mode=True).prompt


def test_the_error_names_the_first_image_over_the_limit():
    assert len(completion([say("user", [image()] * MAX_IMAGES)]).images) == MAX_IMAGES
    with pytest.raises(RequestError, match=rf"content\[{MAX_IMAGES}\]: a request may have at most"):
        completion([say("user", [image()] * (MAX_IMAGES + 1))])


def test_a_type_that_the_engine_lacks_is_unreadable():
    history, types = [say("user", [image(JPEG)])], frozenset({"image/png"})
    with pytest.raises(RequestError, match="the backend does not decode image/jpeg"):
        completion(history, types=types)
    assert NOTE in completion([*history, say("assistant", "Oh."), say("user", "Well?")], types=types).prompt


def test_a_long_tool_loop_with_screenshots_renders_only_what_is_new(monkeypatch):
    model, history, rendered = capabilities(VISION_TEMPLATE), [say("user", "Go")], []
    vision, render = vision_support(model.template, TYPES), model.template.render
    monkeypatch.setattr(
        model.template, "render", lambda messages, *rest: rendered.append(len(messages)) or render(messages, *rest)
    )
    for turn in range(30):
        history += calling(**{f"c{turn}": "{}"}), result(f"c{turn}", [image([RED, BLUE][turn % 2])])
        rendered.clear()
        request = build_completion_request(read("chat", history), model, "grammar", vision)
    assert max(rendered) < 10
    assert shown(request) == shown(completion(history))
    assert [placed.data for placed in request.images] == [RED, BLUE] * 15
