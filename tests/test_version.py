"""pyproject.toml sets the version. These tests hold the files that cannot read it from there to the same one."""

import re
import tomllib
from pathlib import Path

import pytest

from toolcall_proxy import __version__

VERSION = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
IMAGE_TAG = r"/toolcall-proxy:(\S+)"


@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("Dockerfile", r'org\.opencontainers\.image\.version="(.*?)"'),
        ("deploy/helm/toolcall-proxy/Chart.yaml", r"(?m)^(?:version|appVersion): (.*)"),
        ("deploy/kubernetes/sidecar.yaml", IMAGE_TAG),
        ("docs/deployment.md", IMAGE_TAG),
        ("CHANGELOG.md", r"(?s)\A.*?\n## (\d\S*)"),  # This finds the newest release's heading.
    ],
)
def test_a_file_repeats_the_declared_version(file, pattern):
    assert set(re.findall(pattern, Path(file).read_text(encoding="utf-8"))) == {VERSION}


def test_a_metric_gives_the_version(proxy):
    assert f'\ntoolcall_proxy_build_info{{version="{__version__}"}} 1.0\n' in proxy.http.get("/metrics").text
