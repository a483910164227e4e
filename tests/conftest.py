import gc
import json
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import templates
from tests.support.backend import FakeBackend
from tests.support.proxy import serving

# EXAMPLES=2000 searches further than the quick, fixed default.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The imported libraries and the collected tests stay to the end, so the garbage collector need not walk them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _default_log_level():
    """A test that runs a command in this process sets the level, which would change what later tests find logged."""
    logging.getLogger("toolcall_proxy").setLevel(logging.NOTSET)


@pytest.fixture(scope="module")
def _backend():
    with FakeBackend() as backend:
        yield backend


@pytest.fixture
def backend(_backend):
    _backend.reset()
    return _backend


@pytest.fixture(scope="module")
def proxy(_backend):
    """A proxy with default settings, in front of `backend`."""
    with serving(_backend) as proxy:
        yield proxy


@pytest.fixture
def template_file(tmp_path):
    """For backends that do not offer their template."""
    config = {"chat_template": templates.TOOLS, "bos_token": "<s>", "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return str(tmp_path / "tokenizer_config.json")
