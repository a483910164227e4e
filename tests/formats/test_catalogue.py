"""Loading format files, finding formats by name, and the examples in each file."""

from pathlib import Path

import pytest

from tests.support.parsing import CATALOGUE, calls_of, events_of, parse
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.formats.catalogue import Catalogue

OWN = Path("config/my-format.toml")
EXAMPLES = [
    pytest.param(format, text, id=format.name) for format in Catalogue([str(OWN)]).formats for text in format.examples
]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "text"), EXAMPLES)
def test_each_example_gives_the_same_events_wherever_it_is_split(format, text):
    in_one_piece = events_of(format, [text])
    assert all(events_of(format, [text[:at], text[at:]]) == in_one_piece for at in range(len(text)))


@pytest.mark.parametrize(("format", "text"), EXAMPLES)
def test_each_example_parses(format, text):
    answer = parse(format, text)
    assert answer.reasoning in ("", "Look it up.")
    assert answer.content in ("", "One moment.", "Sunny.")
    assert calls_of(answer) == [("forecast", {"city": "Oslo", "days": 2})] if format.call else answer.reasoning


def test_every_format_has_an_example_and_no_name_is_taken_twice():
    assert all(format.examples for format in CATALOGUE.formats if format.call or format.reasoning)
    for key in ("names", "reasoning_names"):
        names = [
            name.replace("-", "").replace("_", "") for format in CATALOGUE.formats for name in getattr(format, key)
        ]
        assert len(names) == len(set(names))


def test_case_dashes_and_underscores_do_not_matter():
    assert CATALOGUE.find("DeepSeek-V32") is CATALOGUE.find("deepseekv32")
    with pytest.raises(SetupError, match="did you mean 'hermes'"):
        CATALOGUE.find("hermez")


def test_reasoning_markers_can_be_replaced_or_turned_off():
    hermes = CATALOGUE.find("hermes")
    assert parse(CATALOGUE.with_reasoning(hermes, "kimi"), "◁think▷a◁/think▷b")[:2] == ("a", "b")
    assert parse(CATALOGUE.with_reasoning(hermes, "none"), "<think>a</think>b")[:2] == ("", "<think>a</think>b")


def test_a_users_file_may_replace_the_format_that_it_extends(tmp_path):
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfnames = "hermes"\r\nextends = "hermes"\r\nend = "<bye>"\r\n')
    format = Catalogue([str(tmp_path)]).find("hermes")
    assert (format.end, format.call) == (("<bye>",), CATALOGUE.find("hermes").call)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("body =", "boddy =", r"call\[0\]: unknown key 'boddy'; did you mean 'body'"),
        ('"tagged"', '"xml"', r"call\[0\].body: Invalid enum value 'xml'"),
        ('close = "</with>"', "close = 5", r"argument.close\[0\]: Expected 'str'"),
        ('close = "</ponder>"', "", r"reasoning\[0\].close: needs a marker"),
        ("{key}", "{kye}", r"argument.open: every spelling needs the hole \{key\}"),
        ("</do>", "</{tool}>", r"unknown hole \{tool\}"),
        ("version = 1", "version = 2", "version 2 is unknown"),
        ("version = 1", 'extends = "hermez"', "extends: .* did you mean 'hermes'"),
        ("[section]", "[section", "not valid TOML.*line"),
    ],
)
def test_a_mistake_is_reported_by_file_and_key(tmp_path, old, new, message):
    file = tmp_path / "bad.toml"
    file.write_text(OWN.read_text().replace(old, new))
    with pytest.raises(SetupError, match=f"bad.toml: .*{message}"):
        Catalogue([str(file)])


def test_a_folder_is_read_as_people_keep_it(tmp_path):
    with pytest.raises(SetupError, match=r"holds no \.toml format file"):
        Catalogue([str(tmp_path)])
    (tmp_path / "M.TOML").write_text('names = "mine"\nextends = "hermes"\n')
    (tmp_path / "._M.toml").write_bytes(b"\x00\x05\x16\x07\xff")
    assert Catalogue([str(tmp_path)]).find("mine").call == CATALOGUE.find("hermes").call
