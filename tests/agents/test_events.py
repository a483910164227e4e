"""Real coding agents meet the ordinary events of a long task. They are judged by their files and their exit status."""

import base64
import itertools
import re
import string
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from examples.local import processes
from tests.agents.agents import call
from tests.agents.model import CONTEXT, Crash, Model, Thought, tokens
from tests.agents.session import KEY, Session

# What parsers and shells like to change.
EXACT = 'def f():\n\treturn "a\\nb" + \'</tool_call>\' + "<|im_end|> $HOME &amp; blåbær 007"\n'
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def long_text(lines):
    """Each line is six tokens. No two are equal, since that would be a loop."""
    labels = itertools.islice(itertools.product(string.ascii_lowercase, repeat=3), lines)
    return "".join(f"line {''.join(label)} of a long file\n" for label in labels)


class Work:
    def __init__(self, agent, folder, stack, *flags):
        self.model = stack.enter_context(closing(Model()))
        thinking = "--chat-template-kwargs", '{"enable_thinking": true}'
        self._proxy = proxy = stack.enter_context(
            processes.proxy("--backend-url", self.model.url, "--api-key", KEY, *thinking, *flags)
        )
        self.session = Session(agent, proxy.url, folder)
        self.path, self.text = self.session.path, self.session.text
        stack.callback(lambda: print(f"The agent:\n{self.session.log[-1200:]}\nThe proxy:\n{proxy.log[-1500:]}"))
        # For looking into a failure.
        stack.callback(lambda: (folder / "prompts").write_text("\n\n=====\n\n".join(self.model.prompts)))

    def do(self, script, prompt="Do the task.", **options):
        self.model.follow(script)
        status = self.session.run(prompt, **options)
        if self.model.failure:
            raise self.model.failure
        assert (status, self.model.finished) == (0, True)

    def helped(self, cause):
        """Whether the proxy itself dealt with the event, so that the agent's answer held an intervention record."""
        metrics = httpx.get(f"{self._proxy.url}/metrics", trust_env=False).text
        return re.search(rf'interventions_total{{.*cause="{cause}".*outcome="helped".*}} [1-9]', metrics) is not None


@pytest.fixture
def begin(agent, tmp_path):
    with ExitStack() as stack:
        yield lambda *flags: Work(agent, tmp_path, stack, *flags)


def test_read_edit_shell_and_resume(agent, begin):
    work = begin()
    Path(work.path("app.py")).write_text("# head\nold_line = 1\n# foot\n")

    def script():
        prompt = yield agent.read(work.path("app.py"))
        assert "old_line = 1" in prompt
        yield "I will fix it.\n" + agent.edit(work.path("app.py"), "old_line = 1\n", EXACT)
        yield agent.shell("cp app.py copy.py")

    def later():
        prompt = yield agent.write(work.path("new.py"), EXACT)
        assert "cp app.py copy.py" in prompt

    work.do(script())
    work.do(later(), "Go on.", resume=True)
    assert work.text("app.py") == work.text("copy.py") == f"# head\n{EXACT}# foot\n"
    assert work.text("new.py") == EXACT


def test_an_image_is_pasted_and_read(agent, begin):
    work = begin()
    Path(work.path("shot.png")).write_bytes(base64.b64decode(PNG))

    def script():
        yield agent.look(work.path("shot.png"))
        prompt = yield agent.write(work.path("out.py"), EXACT)
        assert PNG[:12] not in prompt

    work.do(script(), image=work.path("shot.png"))
    assert work.text("out.py") == EXACT


def numbers(agent, turn, calls=1):
    """Calls that each print about 8,000 tokens, which an agent takes for 2,000.

    On a busy machine Qwen Code loses the output of a command that ends at once.
    """
    starts = (10**15 + (turn * 20 + index) * 1000 for index in range(calls))
    return "\n".join(agent.shell(f"seq {start} {start + 469}; sleep 0.3") for start in starts)


def fill(agent, level):
    prompt = ""
    for turn in range(20):
        prompt = yield numbers(agent, turn, 3 if level - len(tokens(prompt)) > 40_000 else 1)
        if len(tokens(prompt)) >= level:
            return prompt
    raise AssertionError("the context never filled")


def test_the_context_fills(agent, begin):
    work = begin()

    def script():
        for turn in range(20):
            if "SUMMARY-OF-THE-PAST" in (yield numbers(agent, turn)):
                yield agent.write(work.path("out.py"), EXACT)
                return

    work.do(script())
    assert work.text("out.py") == EXACT


def test_the_context_overflows_at_one_stroke(agent, begin):
    work = begin()

    def script():
        yield from fill(agent, 60_000)
        prompt = yield numbers(agent, 20, calls=9)
        assert "SUMMARY-OF-THE-PAST" in prompt
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.model.overflows
    assert work.text("out.py") == EXACT


def test_a_nearly_full_context_cuts_a_call(agent, begin):
    work, text = begin(), long_text(3200)

    def script():
        prompt = yield from fill(agent, 80_000)
        prompt = yield numbers(agent, 20, calls=(CONTEXT - 10_000 - len(tokens(prompt))) // 8100)
        for _ in range(3):
            cuts = work.model.cuts
            yield agent.write(work.path("long.txt"), text)
            if work.model.cuts == cuts:
                return

    work.do(script())
    assert work.model.cuts
    assert work.model.summaries
    assert work.text("long.txt") == text


def test_the_length_limit_cuts_a_call(agent, begin):
    work = begin("--sampling", '{"max_tokens": 32000}')  # for an agent that names no limit

    def script():
        yield agent.write(work.path("half.txt"), long_text(6000))
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.model.cuts
    assert work.text("out.py") == EXACT
    assert not Path(work.path("half.txt")).exists()


def test_the_model_stops_inside_a_call(agent, begin):
    work, text = begin(), EXACT + long_text(9)

    def script():
        whole = agent.write(work.path("out.py"), text)
        yield whole[:-99]
        yield whole

    work.do(script())
    assert work.text("out.py") == text
    assert work.helped("malformed_call")


def test_the_model_stops_inside_its_reasoning(agent, begin):
    work = begin()

    def script():
        yield Thought("I should write the file.")
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.text("out.py") == EXACT
    assert work.helped("unfinished_thought")


def test_a_value_loops(agent, begin):
    work = begin()

    def script():
        yield agent.write(work.path("loop.py"), "print('the same line once more')\n" * 6000)
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.text("out.py") == EXACT
    assert work.helped("value_loop")
    assert not Path(work.path("loop.py")).exists()


def test_one_call_floods_a_turn(agent, begin):
    work = begin()

    def script():
        yield "\n".join([agent.shell("echo once >> log.txt")] * 1000)
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.text("log.txt") == "once\n"
    assert work.text("out.py") == EXACT
    assert work.helped("call_flood")


def test_the_agent_itself_answers_a_wrong_argument_or_tool(agent, begin):
    work = begin()

    def script():
        yield call("teleport", to="mars")
        yield agent.shell("true").replace('"true"', '["true"]')
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.text("out.py") == EXACT


def outage(agent, begin, seconds, written):
    work = begin()

    def script():
        whole = agent.write(work.path("out.py"), EXACT)
        yield agent.shell("echo once >> log.txt")
        yield Crash(whole[:written], seconds)
        yield whole

    work.do(script())
    assert work.text("out.py") == EXACT
    assert work.text("log.txt") == "once\n"


def test_the_backend_restarts_inside_a_call(agent, begin):
    outage(agent, begin, 5, written=-40)


def test_the_backend_is_down_for_45_seconds(agent, begin):
    outage(agent, begin, 45, written=0)


def test_the_backend_is_down_for_longer_than_the_proxy_waits(agent, begin):
    outage(agent, lambda: begin("--backend-wait", 0), 5, written=-40)


def test_an_mcp_tool_is_found_and_called(agent, begin):
    if not agent.stamp:
        pytest.skip("it has no MCP")
    work = begin()

    def script():
        before = yield agent.shell("true")
        if agent.search:
            after = yield agent.search()
            assert "motto_text" not in before
            assert "motto_text" in after
            assert after.startswith(before.rpartition("<|im_start|>assistant")[0])
        yield agent.stamp(EXACT)

    work.do(script(), mcp=[sys.executable, str(Path(__file__).with_name("mcp_server.py")), work.path("ledger")])
    assert work.text("ledger") == EXACT


def test_a_web_search_is_not_made_up(agent, begin):
    if agent.name != "claude":
        pytest.skip("it does not search through the model's API")
    work = begin()

    def script():
        yield agent.search("WebSearch")
        prompt = yield call("WebSearch", query="the news")
        assert "cannot serve web_search" in prompt
        yield agent.write(work.path("out.py"), EXACT)

    work.do(script())
    assert work.text("out.py") == EXACT
