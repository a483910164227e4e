"""Loading a chat template and its tokens from local files."""

import json

import pytest

from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.templates import sources
from toolcall_proxy.templates.template import JinjaTemplate

CONFIG = {
    "bos_token": {"content": "<s>"},
    "eos_token": "</s>",
    "added_tokens_decoder": {
        "5": {"content": "<secret>", "special": True},
        "6": {"content": "<plain>", "special": False},
    },
    "chat_template": [
        {"name": "default", "template": "{{ bos_token }}plain"},
        {"name": "tool_use", "template": "{{ 'tools' }}"},
    ],
}


def test_named_templates_and_tokens_come_from_a_tokenizer_config(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    for place in (tmp_path, tmp_path / "tokenizer_config.json"):
        source = sources.load(str(place))
        template = JinjaTemplate(source)
        assert (template.render([], None, {}), template.render([], [{}], {}), source.special) == (
            "<s>plain",
            "tools",
            {"<secret>"},
        )


def test_a_folders_jinja_file_comes_first_however_it_was_saved(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbf{% generation %}a\r\nb{{ eos_token }}{% endgeneration %}\r\n"
    )
    assert JinjaTemplate(sources.load(str(tmp_path))).render([], None, {}) == "a\nb</s>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jinja", None, "No such file"),
        ("t.jinja", "no template", "holds no Jinja chat template"),
        ("t.jinja", "ok\n{% if %}", "line 2 of the template"),
        ("tokenizer_config.json", "{", "not valid JSON"),
        ("tokenizer_config.json", "{}", "holds no Jinja chat template"),
    ],
)
def test_a_bad_source_names_its_fault(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=f"{name}: .*{message}"):
        JinjaTemplate(sources.load(str(tmp_path / name)))


def test_the_template_gets_every_named_token(tmp_path):
    config = {
        "chat_template": "{{ image_token }} {{ boi_token }} {{ sep_token }} {{ mask_token }} {{ add_bos_token }}",
        "image_token": {"content": "<image>"},
        "extra_special_tokens": {"boi_token": "<boi>"},
        "sep_token": "<sep>",
        "add_bos_token": True,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text('{"mask_token": "<mask>"}')
    assert JinjaTemplate(sources.load(str(tmp_path))).render([], None, {}) == "<image> <boi> <sep> <mask> "


def test_a_config_is_known_by_its_suffix_in_any_case(tmp_path):
    (tmp_path / "TOKENIZER_CONFIG.JSON").write_text(json.dumps(CONFIG))
    assert sources.load(str(tmp_path / "TOKENIZER_CONFIG.JSON")).text == "{{ bos_token }}plain"


@pytest.mark.parametrize("name", ["chat_template.jinja", ""])
def test_blank_lines_after_the_last_tag_are_no_part_of_the_prompt(tmp_path, name):
    for text, prompt in (
        ("{{ 'a' }}\n\n \n", "a"),
        ("{% if true %}a{% endif %}\r\n\r\n\r\n", "a"),
        ("{{ 'a' }}:\n\n", "a:\n"),
    ):
        (tmp_path / "chat_template.jinja").write_text(text, newline="")
        assert JinjaTemplate(sources.load(str(tmp_path / name))).render([], None, {}) == prompt
