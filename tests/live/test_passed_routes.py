"""The OpenAI SDK's embeddings and completions, passed on to llama.cpp."""

import pytest

from examples.local import downloads, processes
from tests.live.servers import THRIFTY
from tests.support.proxy import Clients


@pytest.fixture(scope="module")
def clients():
    """The SDK at the engine itself and at the proxy, each with its name for the model."""
    engine_flags = *THRIFTY, "--alias", "granite", "--embeddings", "--pooling", "mean"
    with (
        processes.llama_cpp(downloads.llama_server(), downloads.granite(), *engine_flags) as engine,
        processes.proxy("--backend-url", engine.url, "--served-model-name", "mine", "--pass-routes", "all") as proxy,
    ):
        yield Clients(engine.url).openai, Clients(proxy.url).openai


def test_embeddings_are_the_engines_own(clients):
    engine, proxy = clients
    own = engine.embeddings.create(model="granite", input=["heron", "crane"]).data
    passed = proxy.embeddings.create(model="mine", input=["heron", "crane"]).data
    assert len(passed) == 2
    assert passed[0].embedding != passed[1].embedding
    for one, other in zip(own, passed, strict=True):
        assert other.embedding == pytest.approx(one.embedding, abs=0.01)


def test_a_completion_comes_with_and_without_streaming(clients):
    engine, proxy = clients
    ask = {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
    own = engine.completions.create(model="granite", **ask).choices[0].text
    streamed = "".join(chunk.choices[0].text for chunk in proxy.completions.create(model="mine", stream=True, **ask))
    assert proxy.completions.create(model="mine", **ask).choices[0].text == streamed == own != ""
