"""Real coding agents hold a conversation of several tool loops, and the engine reads little but their new text.

`TEMPLATE=file` takes a real ChatML template in place of the project's own imitation.
"""

import json
import os
import time
from contextlib import closing
from pathlib import Path

import pytest

from examples.local import processes
from tests.agents.model import Model, offers_tools
from tests.agents.session import KEY, Session
from tests.support import templates
from tests.support.prefix_cache import PrefixCache
from tests.support.prompting import capabilities
from toolcall_proxy.formats.writing import write_calls

_ASSISTANT, _END = "<|im_start|>assistant", "<|im_end|>"
_QUESTIONS, _STEPS = 3, 6  # Claude Code sends a system message after five silent steps.


def new_characters(prompt):
    """The length of what follows the model's last turn, which no cache can hold."""
    last_turn = prompt.rindex(_ASSISTANT, 0, prompt.rindex(_ASSISTANT))
    return len(prompt) - prompt.index(_END, last_turn)


def test_the_engine_reads_little_but_new_text_while_an_agent_waits(agent, tmp_path):
    if agent.name == "qwen":
        pytest.skip("Qwen Code rewrites its earlier user messages on each resume, so no prefix can hold.")
    template = Path(os.environ["TEMPLATE"]).read_text() if "TEMPLATE" in os.environ else templates.DROPS_REASONING
    format = capabilities(template).format

    def tool_loop(question):
        for step in range(_STEPS):
            Path(session.path(name := f"file_{question}_{step}.py")).write_text(f"value_{step} = {question}\n" * 100)
            call = json.loads(agent.read(session.path(name)).splitlines()[1])
            yield write_calls(format, [(call["name"], call["arguments"])])

    thinking = "--chat-template-kwargs", '{"enable_thinking": true}'
    with (
        closing(Model(template)) as model,
        processes.proxy("--backend-url", model.url, "--api-key", KEY, *thinking) as proxy,
    ):
        session = Session(agent, proxy.url, tmp_path)
        for question in range(_QUESTIONS):
            model.follow(tool_loop(question))
            assert session.run(f"Read the files of part {question}.", resume=question > 0) == 0
            assert model.finished
            time.sleep(1)  # The user reads the answer.

    cache, read, new, is_first = PrefixCache(), 0, 0, True
    for prompt, generated in model.generations:
        characters = cache.read(prompt, generated or "")
        if generated is not None and offers_tools(prompt):
            read, new = (0, 0) if is_first else (read + characters, new + new_characters(prompt))
            is_first = False
    print(f"{agent.name} waited for {read:,} characters, of which {new:,} were new: {read / new:.3f}")
    assert read <= 1.05 * new
