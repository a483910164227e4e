"""One request against a backend: its choices, its usage, its waiting, and the end of its context."""

import pytest

from tests.support.backend import FakeBackend, Script
from tests.support.proxy import HELLO, eventually, serving
from toolcall_proxy.backends.base import Backend
from toolcall_proxy.core.errors import RequestError
from toolcall_proxy.generation import request

AGENT = "/agent/v1/chat/completions"


def test_each_streamed_choice_has_its_own_index_and_seed(proxy, backend):
    backend.say("one", "two", "six")
    choices = [choice for chunk in proxy.events(n=3, seed=7) for choice in chunk["choices"]]
    texts = ["".join(one["delta"].get("content") or "" for one in choices if one["index"] == at) for at in range(3)]
    by_seed = dict(zip((body["seed"] for body in backend.requests), ("one", "two", "six"), strict=True))
    assert texts == [by_seed[seed] for seed in (7, 8, 9)]


def test_the_choices_seeds_stay_within_64_bits_and_none_is_invented(proxy, backend):
    proxy.choice(n=2, seed=2**63 - 1)
    assert sorted(body["seed"] for body in backend.requests) == [0, 2**63 - 1]
    proxy.choice(n=2)
    assert not any("seed" in body for body in backend.requests[2:])


def test_if_one_choice_fails_the_others_are_stopped(proxy, backend):
    endless = Script(["word"] * 1000, pause=0.02)
    backend.scripts = [endless, Script(["a"], pause=0.05, error="died")]
    assert proxy.post(n=2, interventions=[]).status_code == 502
    assert endless.abandoned.wait(10)


def test_the_prompt_is_counted_apart_only_if_the_generation_gave_no_usage_and_the_client_wants_it(proxy, backend):
    proxy.choice()
    backend.say(["a", "STOP", *"b" * 50], pause=0.001)
    proxy.events(stop="STOP")
    assert "/tokenize" not in backend.paths
    assert proxy.post(stop="STOP").json()["usage"]["prompt_tokens"] == len(backend.prompt)


def test_a_stream_of_messages_begins_with_an_estimate_of_four_characters_a_token(proxy, backend):
    start = proxy.events("/v1/messages", max_tokens=9)[0]
    assert start["message"]["usage"]["input_tokens"] == -(-len(backend.prompt) // 4)


def test_the_pauses_in_an_outage_double_up_to_two_seconds_and_end_with_the_wait(backend, monkeypatch):
    class Clock:
        """Stands for both `time` and `asyncio`, so that a pause takes no time."""

        pauses = ()

        def monotonic(self):
            return sum(self.pauses)

        async def sleep(self, seconds):
            self.pauses += (seconds,)

    monkeypatch.setattr(request, "time", clock := Clock())
    monkeypatch.setattr(request, "asyncio", clock)
    with serving(backend, backend_wait=7) as proxy:
        backend.say("", status=503)
        assert proxy.error() == (503, "backend_busy")
    assert clock.pauses == (0.25, 0.5, 1, 2, 2, 1.25)


@pytest.mark.slow
def test_an_answer_is_not_continued_by_another_model():
    with FakeBackend() as backend, serving(backend, backend_wait=10) as proxy:
        backend.scripts = [Script(["Half"], finish=None), Script([], status=503)]
        with proxy.http.stream("POST", AGENT, json={"messages": HELLO, "stream": True}) as response:
            eventually(lambda: len(backend.requests) > 1)
            backend.models = ["other"]
            last = response.read().decode().rpartition("data: {")[2]
    assert '"The backend now serves another model; ask again' in last
    assert '"model_not_ready"' in last


@pytest.mark.parametrize(("unused", "is_full"), [(32, True), (33, False)])
def test_a_cut_within_32_tokens_of_the_contexts_end_is_an_overflow_for_an_agent(proxy, backend, unused, is_full):
    proxy.choice()
    backend.say(["a"], finish="length", tokens_per_piece=backend.context - len(backend.prompt) - unused)
    answer = proxy.http.post(AGENT, json={"messages": HELLO}).json()
    if is_full:
        assert "The prompt leaves too little room for the answer" in answer["error"]["message"]
    else:
        assert answer["choices"][0]["finish_reason"] == "length"


def test_choices_add_up_their_tokens_and_count_their_prompt_once(proxy, backend):
    backend.say(["<think>", "Hm", "</think>", "a", "b"], tokens_per_piece=2)
    usage = proxy.post(n=2).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(backend.prompt), 20)
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 12


def test_token_ids_come_with_the_prompts_ids_and_no_logprobs(proxy, backend):
    backend.say(["a", "b"])
    answer = proxy.post(return_token_ids=True).json()
    assert answer["prompt_token_ids"] == [*map(ord, backend.prompt)]
    assert (answer["choices"][0]["token_ids"], answer["choices"][0]["logprobs"]) == ([97, 98, 3], None)


def test_a_count_that_fails_does_not_fail_the_answer(proxy, backend, monkeypatch):
    async def refuse(*_, **__):
        raise RequestError("No.")

    monkeypatch.setattr(Backend, "count", refuse)
    backend.say(["a", "STOP", *"b" * 50], pause=0.001)
    answer = proxy.post(stop="STOP").json()
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == ("a", 0)
