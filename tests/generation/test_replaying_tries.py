"""A capture replays to what the client got, whatever became of each try."""

import json

from tests.support.proxy import TOOLS, call, eventually, serving
from toolcall_proxy.cli.main import main


def test_a_try_that_was_not_accepted_changes_nothing_in_the_replay(backend, tmp_path, capsys):
    backend.say("I will look. " + call("\bOslo"), "Elsewhere")
    with serving(backend, capture_dir=str(tmp_path)) as proxy:
        message = proxy.choice(tools=TOOLS, tool_call_delivery="verified")["message"]
        (capture,) = eventually(lambda: [*tmp_path.glob("*.json")])
    assert main(["parse", str(capture), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert [one["outcome"] for one in replayed["rewinds"]] == ["failed"]
    assert replayed["content"] == message["content"] == "I will look."


def test_a_capture_that_cannot_be_saved_is_named_in_the_log(backend, tmp_path, caplog):
    backend.say(call())
    (folder := tmp_path / "captures").mkdir()
    with serving(backend, capture_dir=str(folder)) as proxy:
        folder.rmdir()
        assert proxy.choice(tools=TOOLS)["finish_reason"] == "tool_calls"
        eventually(lambda: "cannot save the capture" in caplog.text)
    assert str(folder) in caplog.text
