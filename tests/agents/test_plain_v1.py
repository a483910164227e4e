"""pi runs whatever part of a call it is sent. Here it uses plain /v1, and the proxy has its default settings."""

import json
from contextlib import closing

import pytest

from examples.local import processes
from tests.agents.model import Model
from tests.agents.session import Session

BASE_PATHS = {"openai-completions": "/v1", "openai-responses": "/v1", "anthropic-messages": ""}


@pytest.mark.parametrize("fault", ["cut", "broken"])
@pytest.mark.parametrize("api", BASE_PATHS)
def test_half_a_call_is_never_run(agent, tmp_path, api, fault):
    if agent.name != "pi":
        pytest.skip("of these agents, only pi completes half a call and runs it")
    with closing(Model()) as model, processes.proxy("--backend-url", model.url) as proxy:
        session = Session(agent, proxy.url, tmp_path)
        entry = {"baseUrl": proxy.url + BASE_PATHS[api], "api": api, "apiKey": "unused"}
        provider = entry | {"models": [{"id": "any", "maxTokens": 1500}]}
        settings = {"defaultProvider": "proxy", "defaultModel": "any", "retry": {"baseDelayMs": 10}}
        folder = session.home / ".pi/agent"
        (folder / "models.json").write_text(json.dumps({"providers": {"proxy": provider}}))
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "extensions/toolcall-proxy.ts").unlink()

        def script():
            whole = agent.write(session.path("out.txt"), "a line of the file\n" * (2000 if fault == "cut" else 20))
            for _ in range(30):  # The model repeats its mistake.
                yield whole if fault == "cut" else whole[:-60]

        model.pause = 0.002
        model.follow(script())
        status = session.run("Do the task.")
    assert not (session.project / "out.txt").exists()
    assert status == 1
    assert "and was not run" in session.log
    assert fault == "broken" or len(model.prompts) == 1  # a retry would only be cut again
