"""A GGUF file as the source of a chat template."""

import pytest

from tests.support import templates
from tests.support.gguf_files import write_gguf
from tests.support.proxy import HELLO, TOOLS
from toolcall_proxy import Model, SetupError


def test_the_header_alone_gives_the_template_and_the_special_tokens(tmp_path):
    file = write_gguf(tmp_path / "no-suffix", "{{ bos_token }}é{{ eos_token }}" + templates.TOOLS)
    file.write_bytes(file.read_bytes()[:-4000])
    model = Model.load(file)
    prompt = model.render([{"role": "user", "content": "<extra_id_7>"}]).text
    assert (model.format, model.warnings) == ("hermes", [])
    assert prompt.startswith("<s>é<|im_end|>")
    assert "extra_id_7" in prompt and "<extra_id_7>" not in prompt


def test_a_second_template_is_used_for_tools(tmp_path):
    named = [{"name": name, "template": name + templates.TOOLS} for name in ("default", "tool_use")]
    model = Model.load(write_gguf(tmp_path / "m.gguf", named))
    assert model.render(HELLO).text.startswith("default")
    assert model.render(HELLO, TOOLS).text.startswith("tool_use")


def test_a_file_without_a_template_and_a_damaged_file_are_refused(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", "")
    with pytest.raises(SetupError, match="holds no Jinja chat template"):
        Model.load(file)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SetupError, match="GGUF header cannot be read"):
        Model.load(file)
    with pytest.raises(SetupError, match="check the path"):
        Model.load("models/missing.gguf")
