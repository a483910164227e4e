"""Deriving a tool call format from a template that no built-in format fits."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import templates
from tests.support.grammars import Grammar, grammar_for, without_release
from tests.support.parsing import CATALOGUE, FORMATS, TOOLS, calls_of, parse
from tests.support.prompting import calling, capabilities, render, result, say
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.formats.catalogue import Catalogue, format_file
from toolcall_proxy.formats.writing import withheld_closer, write_calls
from toolcall_proxy.templates.detection import derived_format

CALLS = [("save", {"path": "007", "body": 'a <b>"c"</b>\n\\d'}), ("clock", {}), ("forecast", {"city": "Å", "days": 2})]
EACH = "{% for k, v in c.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
JSON = "{{ c.arguments | tojson }}"
# Syntaxes that no built-in format has: the call, and what stands before, between and after calls.
INVENTED = {
    "object": ("<act>{{ c | tojson }}</act>",),
    "other keys": ('<act>{"args": ' + JSON + ', "id": "{{ t.id }}", "tool": "{{ c.name }}"}</act>', "", "\n"),
    "nested object": ('<act>{"type": "function", "function": {{ c | tojson }}}</act>',),
    "list in an object": ("{{ c | tojson }}", '{"calls": [', ", ", "]}"),
    "lines": ("{{ c | tojson }}", "[CALLS]\n", "\n", "\n[/CALLS]"),
    "plain words": ("Action: {{ c.name }}\nAction Input: " + JSON, "", "\n"),
    "signs": ("✿FUNCTION✿: {{ c.name }}\n✿ARGS✿: " + JSON, "", "\n"),
    "name alone": ("{{ c.name }}\n" + JSON, "", "\n"),
    "numbered": ('<run n="{{ loop.index0 }}" tool="{{ c.name }}">' + JSON + "</run>", "<runs>", "", "</runs>"),
    "no section closer": ("<|run|>{{ c.name }}<|with|>" + JSON + "<|done|>", "<|runs|>"),
    "fenced python": (
        "{{ c.name }}(" + EACH + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})",
        "```tool_code\n",
        "\n",
        "\n```",
    ),
    "tags": ("<do {{ c.name }}>" + EACH + "<set {{ k }}>" + VALUE + "</set>{% endfor %}</do>", "<plan>", "", "</plan>"),
    "elements": ("<use><tool>{{ c.name }}</tool>" + EACH + "<{{ k }}>" + VALUE + "</{{ k }}>{% endfor %}</use>",),
    "square tags": ("[RUN]{{ c.name }}" + EACH + "[KEY]{{ k }}[IS]" + VALUE + "[/KEY]{% endfor %}[/RUN]",),
}


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_format_derived_from_a_built_in_one_parses_its_calls(format):
    if format.name == "functionary_v32":  # Its markers are plain words, which cannot be derived.
        with pytest.raises(SetupError):
            derived_format(templates.Imitation(format))
        return
    answer = parse(derived_format(templates.Imitation(format)), write_calls(format, CALLS))
    assert (calls_of(answer), answer.content.strip()) == (CALLS, "")


@pytest.mark.parametrize("syntax", INVENTED.values(), ids=INVENTED)
def test_an_unknown_syntax_serves_parsing_and_grammars(syntax):
    found = capabilities(templates.looping(*syntax))
    assert found.format.name == "derived"
    assert "derived from the template" in found.choice.reason
    past = calling(a="{}", b="{}", c="{}")
    for call, (name, arguments) in zip(past["tool_calls"], CALLS, strict=True):
        call["function"] = {"name": name, "arguments": arguments}
    written = render(found, say("user", "Q"), past, *(result(id, "R") for id in "abc"))
    answer = parse(found.format, written.split("<|turn|>assistant\n")[1].partition("<|turn|>")[0])
    assert (calls_of(answer), answer.content.strip()) == (CALLS, "")

    grammar = Grammar(without_release(grammar_for(found.format, [TOOLS["forecast"]]).grammar))
    assert grammar.accepts(
        write_calls(found.format, [("tool0", {"days": 2})]).removesuffix(withheld_closer(found.format))
    )
    forced = grammar.sample(random.Random(0), [*filter(None, map(str.strip, found.format.markers())), '"', "}"])
    assert parse(found.format, forced, tools={"tool0": TOOLS["forecast"]}).calls


@pytest.mark.parametrize(
    "call", ["<act>{{ c.arguments | tojson }}</act>", "{{ c.name }} {{ c.arguments.values() | join(' ') }}"]
)
def test_what_cannot_be_derived_is_an_error_that_shows_the_sample(call):
    with pytest.raises(SetupError, match=r"no format reads.*ProbeValue.*--format-file"):
        capabilities(templates.looping(call))


def test_a_format_that_reads_only_its_own_probe_is_refused():
    escaping = "<do {{ c.name }}>" + EACH + "<set {{ k }}>{{ v | e }}</set>{% endfor %}</do>"
    with pytest.raises(SetupError, match="none could be derived"):
        capabilities(templates.looping(escaping))


@pytest.mark.parametrize("format", CATALOGUE.formats, ids=lambda format: format.name)
def test_a_printed_format_loads_as_the_same(format, tmp_path):
    (tmp_path / "printed.toml").write_text(format_file(format), encoding="utf-8")
    assert Catalogue([str(tmp_path)]).formats[0] == format


def test_the_command_prints_a_format_file(tmp_path):
    (tmp_path / "model.jinja").write_text(templates.looping(*INVENTED["tags"]))
    command = [Path(sys.executable).with_name("toolcall-proxy"), "formats", "--derive", tmp_path / "model.jinja"]
    (tmp_path / "derived.toml").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    format = Catalogue([str(tmp_path)]).find("derived")
    assert calls_of(parse(format, "<plan><do forecast><set days>2</set></do></plan>")) == [("forecast", {"days": 2})]
