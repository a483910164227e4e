import html
import json
import os
import re
import shlex
from datetime import UTC, datetime, timedelta
from typing import get_args

import pytest

from tests.support.captures import LONG_CALLS, load, report, rewind, serve_long_call, write, write_fixed, write_hostile
from tests.support.proxy import HELLO, TOOLS, WEATHER, call, eventually, serving
from toolcall_proxy.captures import summary, wording
from toolcall_proxy.captures.capture_file import RecordedCause
from toolcall_proxy.cli.main import main
from toolcall_proxy.generation.prefix_breaks import BreakCause

VERSION_1 = {"capture": "toolcall-proxy", "version": 1, "format": "hermes", "reasoning_parser": "auto"}
VERSION_1 |= {
    "end_tokens": ["<|im_end|>"],
    "start": "turn",
    "tools": {"weather": WEATHER},
    "finish": "stop",
    "prompt": "Hi",
}


def words(page):
    """The page's text, without its markup."""
    body = re.sub(r"<(style|script)>.*?</\1>|<[^>]*>", " ", page.read_text(encoding="utf-8"), flags=re.S)
    return " ".join(html.unescape(body).split())


def marked(page, tag):
    return [html.unescape(text).strip() for text in re.findall(f"<{tag}>(.*?)</{tag}>", page.read_text(), re.S)]


def faults(file):
    return [(one.cause, one.tool, one.outcome, one.count, one.tokens) for one in load(file).faults]


def test_a_served_answer_is_shown_from_its_fault_to_its_replay(backend, tmp_path, capsys):
    (folder := tmp_path / "it's $here").mkdir()
    backend.say(call().partition("lo")[0], ' "Oslo"}}</tool_call>', "Fine.")
    with serving(backend, capture_dir=str(folder)) as proxy:
        body = {"messages": HELLO, "tools": TOOLS}
        fixed, clean = (proxy.http.post("/agent/v1/chat/completions", json=body).json() for _ in range(2))
        eventually(lambda: len([*folder.glob("*.json")]) == 2)
    page = report(folder)
    (intervention,), text = fixed["toolcall_proxy"]["interventions"], words(page)
    total = fixed["usage"]["completion_tokens"] + clean["usage"]["completion_tokens"]
    assert "Answers with a fault 50% 1 of 2 Faults fixed 100% 1 of 1" in text
    assert f"{intervention['tokens']} of {total} generated" in text
    assert (marked(page, "mark"), marked(page, "ins")) == (['"Os'], ['"Oslo"}}</tool_call>'])
    assert 'The client got Call weather {"city": "Oslo"}' in text
    command = html.unescape(re.search('class="command">(.*?)<', page.read_text())[1])
    capsys.readouterr()
    assert main(shlex.split(command)[1:]) == 0
    assert '{"city": "Oslo"}' in capsys.readouterr().out


def test_attempts_at_one_fault_count_once_and_later_faults_are_marked_in_the_text_as_it_then_stood(tmp_path):
    second = len(call()) + call(8).index("8")
    rewinds = [rewind(outcome="failed", applied=False), rewind(), rewind(fault=1, keep=second, resume=second + 1)]
    file = write(tmp_path, "a", raw=call(7) + call(8), rewinds=rewinds)
    assert faults(file) == [("invalid_arguments", "weather", "helped", 1, tokens) for tokens in (6, 3)]
    assert marked(report(tmp_path), "mark") == ["7", "8"]


def test_a_fault_that_a_failed_intervention_left_is_not_counted_twice(tmp_path):
    violation, comma = {"kind": "invalid_arguments", "tool": "weather"}, {"kind": "trailing_comma", "tool": "weather"}
    file = write(
        tmp_path, "a", rewinds=[rewind(outcome="failed", applied=False)], slips=[comma, violation, violation, comma]
    )
    assert faults(file) == [
        ("invalid_arguments", "weather", "failed", 1, 3),
        ("trailing_comma", "weather", "repaired", 2, 0),
        ("invalid_arguments", "weather", "left", 1, 0),
    ]
    assert "Faults fixed 50% 2 of 4, 2 by the parser" in words(report(tmp_path))


def test_an_error_is_a_case_and_a_client_that_left_is_none(tmp_path):
    write(tmp_path, "a", sent={"error": {"code": "backend_timeout", "message": "Too slow"}})
    write(tmp_path, "b", sent={"error": {"code": "client_gone"}})
    text = words(report(tmp_path))
    assert "Errors sent to clients 1 50%" in text
    assert "Error backend_timeout Too slow" in text
    assert "1 case" in text


def test_captures_of_both_releases_open_and_are_dated_by_their_files(tmp_path):
    retry = {"cause": "malformed_call", "bridge": "Again.", "start": "turn", "finish": None, "raw": call()[:20]}
    later = [retry, {"cause": "resume", "bridge": "", "start": None, "finish": "stop", "raw": call()[20:]}]
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    first.write_text(json.dumps(VERSION_1 | {"raw": call().replace('"}}', '",}}')}))
    second.write_text(json.dumps(VERSION_1 | {"raw": call().partition("lo")[0], "later": later}))
    for day, file in enumerate((first, second), 1):
        os.utime(file, (0, datetime(2025, 5, day, 9, 30, tzinfo=UTC).timestamp()))
    assert faults(first) == [("trailing_comma", "weather", "repaired", 1, 0)]
    assert faults(second) == [("malformed_call", "weather", "unknown", 1, 0), ("resume", "", "unknown", 1, 0)]
    text = words(report(tmp_path))
    assert "2025-05-01 09:30 to 2025-05-02 09:30 UTC" in text
    assert "Errors sent" not in text
    assert text.count('The last attempt reads as Call weather {"city": "Oslo"}') == 2


def test_version_1_in_an_unknown_format_is_not_passed_off_as_clean(tmp_path):
    raw = '<actions><do tool="weather"><with name="city">Os'
    (tmp_path / "a.json").write_text(json.dumps(VERSION_1 | {"format": "my_model", "raw": raw, "finish": "length"}))
    assert "1 could not be parsed again" in words(report(tmp_path))
    text = words(report(tmp_path, "--format-file", "config/my-format.toml"))
    assert "weather cut_call" in text
    assert "a.json --format-file" in text


def test_damaged_files_are_named_and_skipped(tmp_path, capsys):
    whole = write_fixed(tmp_path, "valid").read_text()
    (tmp_path / "windows.json").write_text(json.dumps(json.loads(whole), indent=1), "utf-8-sig", newline="\r\n")
    damaged = {"cut": whole[:90], "empty": "", "other": "[]", "typed": whole.replace('"tokens": 3', '"tokens": []')}
    damaged |= {"newer": whole.replace('"version": 2', '"version": 4'), "deep": whole[:-1] + ', "x": ' + "[" * 100_000}
    for name, text in damaged.items():
        (tmp_path / f"{name}.json").write_text(text)
    (tmp_path / "binary.json").write_bytes(b"\xff\xfe")
    (tmp_path / "._valid.json").write_bytes(b"\0")
    text, printed = words(report(tmp_path)), capsys.readouterr().out
    assert "2 answers" in text
    assert "7 files skipped" in text
    assert all(f"{name}.json" in text and f"{name}.json" in printed for name in (*damaged, "binary"))


def test_the_page_says_when_there_is_nothing_to_show(tmp_path):
    assert "No captures" in words(report(tmp_path))
    write(tmp_path, "a")
    assert "No fault and no error was found in 1 answer." in words(report(tmp_path))


def test_only_its_owner_can_read_the_page_even_if_the_file_was_there(tmp_path):
    page = report(tmp_path)
    assert page.stat().st_mode & 0o777 == 0o600
    page.chmod(0o644)
    assert report(tmp_path).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [("missing", "r.html", "No such file"), (".", "no/r.html", "cannot write"), (".", "a.json", "would overwrite")],
)
def test_a_wrong_path_is_refused(tmp_path, capsys, source, output, message):
    before = (file := write(tmp_path, "a")).read_text()
    assert main(["report", str(tmp_path / source), "--output", str(tmp_path / output)]) == 2
    assert message in capsys.readouterr().err
    assert file.read_text() == before


def test_text_stays_text_and_unseen_characters_are_spelled_out(tmp_path):
    write_hostile(tmp_path)
    write_fixed(tmp_path, os.fsdecode(b"caf\xe9"), raw=call(7) + "\0\u202e\r")
    page = report(tmp_path)
    assert page.read_text().count("<script") == 1
    assert "<img" not in page.read_text()
    assert all(text in words(page) for text in ("{{ 7 * 7 }}", r"\x00\u202e\r", r"caf\udce9"))


def test_a_long_text_is_cut_round_its_fault(tmp_path):
    keep = 1_000_000 + call(7).index("7")
    write(tmp_path, "a", raw="a" * 1_000_000 + call(7) + "z" * 1_000_000, rewinds=[rewind(keep=keep, resume=keep + 1)])
    page = report(tmp_path)
    assert page.stat().st_size < 50_000
    assert marked(page, "mark") == ["7"]
    assert "more characters" in words(page)


@pytest.mark.parametrize("seconds", [0, 1, 95, 3600, 10**6, 10**9])
def test_the_timeline_has_few_bars_and_every_answer(tmp_path, seconds):
    times = (datetime(2001, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds * step / 6) for step in range(7))
    loaded = [load(write(tmp_path, "a", time=time.isoformat())) for time in times]
    bars = summary.timeline(loaded).bars
    assert len(bars) <= 48
    assert sum(bar.answers for _, bar in bars) == 7
    assert bars[0][1].answers
    assert bars[-1][1].answers


def test_every_cause_has_its_words():
    assert {*wording.INTERVENTIONS} == {cause for causes in get_args(RecordedCause) for cause in get_args(causes)}


def test_every_prefix_break_has_its_words():
    assert {*wording.PREFIX_BREAKS} == {"", *get_args(BreakCause)}


def test_calls_in_captures_of_older_versions_are_checked_too(tmp_path):
    (old := tmp_path / "old.json").write_text(json.dumps(VERSION_1 | {"raw": call(7)}))
    invented = write(tmp_path, "a", raw=call(name="search"), sent={"calls": [{"name": "search", "arguments": "{}"}]})
    assert faults(old) == [("invalid_arguments", "weather", "left", 1, 0)]
    assert faults(invented) == [("unknown_tool", "search", "left", 1, 0)]


@pytest.mark.slow
def test_a_call_that_cannot_be_checked_is_not_passed_off_as_clean(tmp_path):
    deep = '{"city": ' + "[" * 5000 + "]" * 5000 + "}"
    file = write(tmp_path, "a", sent={"calls": [{"name": "weather", "arguments": deep}]})
    assert faults(file) == [("unchecked_arguments", "weather", "left", 1, 0)]


def test_a_folder_of_damaged_captures_is_not_called_empty(tmp_path):
    (tmp_path / "a.json").write_text('{"capture": "toolcall-proxy", ')
    text = words(report(tmp_path))
    assert "No file could be read" in text
    assert "No captures" not in text


@pytest.mark.parametrize("has_faults", [False, True])
def test_the_page_shows_how_much_prompt_was_read_again_and_why(tmp_path, has_faults):
    broken = {"tokens": 1000, "cached": 100, "prefix_break": "tools_changed", "prefix_break_at": 2000}
    for choice in (0, 1):  # The choices of one request share its prompt.
        write(tmp_path, f"a{choice}", version=3, choice=choice, reading=broken, prompt="." * 2000 + "Here")
    write(tmp_path, "b", version=3, reading={"tokens": 2000, "cached": 1950})
    (write_fixed if has_faults else write)(tmp_path, "c", version=3, reading={"tokens": 500})
    text = words(report(tmp_path))
    assert "tools_changed 1 1,000 900 90% No break" in text
    assert "extended the last 2 2,000 50 2.5%" in text
    assert "did not report its cache for 1 request," in text
    assert "from character 2,000 Here" in text
    assert ("Prompt read again 30% 900 of 3,000 tokens" in text) == has_faults


@pytest.mark.slow
@pytest.mark.parametrize("cause", LONG_CALLS)
def test_a_fault_in_the_middle_of_2000_lines_is_on_the_page(backend, tmp_path, cause):
    page = report(serve_long_call(backend, tmp_path, cause))
    place = re.search(f'data-cause="{cause}" data-status.*?<b class="place">(.*?)</b>', page.read_text(), re.S)[1]
    assert LONG_CALLS[cause].wrong in html.unescape(place)[:40]
    assert "line 999 " in marked(page, "mark")[0]
    assert page.stat().st_size < 80_000
