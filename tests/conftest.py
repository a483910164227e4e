import os

import pytest
from hypothesis import HealthCheck, settings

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
