"""The real Dockerfile, built and run with buildah. Needs root, buildah and debootstrap, and no container registry."""

import json
import os
import shutil
import signal
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from examples.local.downloads import CACHE
from examples.local.processes import free_port, running
from tests.support.proxy import HELLO, TOOLS, Clients, call

ROOT = Path(__file__).parents[2]
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def debian():
    """A root file system that stands in for the Python base image."""
    folder = CACHE / "debian-12"
    if not (folder / ".complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        packages = "--include=python3,python3-venv,ca-certificates"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", folder], check=True)
        for leftover in ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(folder / leftover)  # each build step copies the whole file system
        (folder / ".complete").touch()
    return folder


class Image:
    """The image and one container of it, in a store of their own."""

    def __init__(self, store):
        self._buildah = ["buildah", "--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run"]

    def buildah(self, *arguments):
        return subprocess.check_output([*self._buildah, *arguments], text=True).strip()

    def build(self):
        base = self.buildah("from", "scratch")
        self.buildah("add", base, debian(), "/")
        # pip has to trust what this machine trusts, which matters behind a package mirror.
        self.buildah("add", base, ssl.get_default_verify_paths().cafile or BUNDLE, BUNDLE)
        self.buildah("config", "--env=PATH=/usr/sbin:/usr/bin", f"--env=PIP_CERT={BUNDLE}", base)
        self.buildah("commit", "--rm", base, "localhost/base")
        options = "--isolation=chroot", "--pull-never", "--format=docker", "--build-arg=BASE=localhost/base"
        self.buildah("bud", *options, "--tag=localhost/proxy", ROOT)
        self.config = json.loads(self.buildah("inspect", "--type=image", "localhost/proxy"))["Docker"]["config"]
        self.container = self.buildah("from", "--pull-never", "localhost/proxy")
        self.files = Path(self.buildah("mount", self.container))

    def command(self, *words, **variables):
        env = [f"--env={name}={value}" for name, value in variables.items()]
        return [*self._buildah, "run", "--isolation=chroot", *env, self.container, "--", *words]

    @contextmanager
    def serving(self, port, *flags, **variables):
        """The entrypoint, as `docker run` would start it but on this machine's loopback, and its process id."""
        command = self.command(*self.config["Entrypoint"], *flags, TOOLCALL_PROXY_HOST="127.0.0.1", **variables)
        with running(command, port, "/ready") as server:
            pid = first_process(server.process.pid)
            try:
                yield Clients(server.url), pid
            finally:
                if Path(f"/proc/{pid}").exists():
                    os.kill(pid, signal.SIGTERM)
                server.process.wait(40)

    def is_healthy(self, **variables):
        _, *check = self.config["Healthcheck"]["Test"]
        return subprocess.run(self.command(*check, **variables), capture_output=True).returncode == 0

    def outside_tmp(self):
        paths = (path for path in self.files.rglob("*") if not path.is_relative_to(self.files / "tmp"))
        return {path: path.lstat().st_mtime_ns for path in paths if not path.is_symlink() and path.is_file()}


def first_process(pid):
    """The container's own first process, below buildah's."""
    while Path(f"/proc/{pid}/cmdline").read_text().startswith("buildah"):
        (pid,) = subprocess.check_output(["pgrep", "-P", str(pid)], text=True).split()
    return int(pid)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        pytest.fail("building the image needs root, buildah and debootstrap")
    store = tmp_path_factory.mktemp("images")
    image = Image(store)
    try:
        image.build()
        yield image
    finally:
        image.buildah("rm", "--all")
        shutil.rmtree(store)


def called(clients):
    function = clients.choice(tools=TOOLS)["message"]["tool_calls"][0]["function"]
    return function["name"], json.loads(function["arguments"])


def test_a_published_port_reaches_the_server(image):
    assert "TOOLCALL_PROXY_HOST=0.0.0.0" in image.config["Env"]
    assert list(image.config["ExposedPorts"]) == ["8090/tcp"]


def test_the_label_gives_the_installed_version(image):
    installed = subprocess.check_output(image.command("toolcall-proxy", "--version"), text=True).strip()
    assert image.config["Labels"]["org.opencontainers.image.version"] == installed


def test_flags_serve_a_tool_call_as_an_ordinary_user(image, backend):
    backend.say(call())
    port = free_port()
    with image.serving(port, "--backend-url", backend.url, "--port", port) as (clients, pid):
        assert called(clients) == ("weather", {"city": "Oslo"})
        assert "Uid:\t10001\t10001" in Path(f"/proc/{pid}/status").read_text()


def test_variables_alone_serve_with_two_workers_that_write_only_to_tmp(image, backend):
    backend.say(call())
    port = free_port()
    assert not image.is_healthy(TOOLCALL_PROXY_PORT=port)
    before = image.outside_tmp()
    variables = {"TOOLCALL_PROXY_BACKEND_URL": backend.url, "TOOLCALL_PROXY_PORT": port, "TOOLCALL_PROXY_WORKERS": 2}
    with image.serving(port, **variables) as (clients, _):
        assert image.is_healthy(TOOLCALL_PROXY_PORT=port)
        assert called(clients) == ("weather", {"city": "Oslo"})
    assert image.outside_tmp() == before


def test_sigterm_lets_an_open_stream_finish(image, backend):
    backend.say(["word "] * 30, pause=0.1)
    port = free_port()
    with (
        image.serving(port, "--backend-url", backend.url, "--port", port) as (clients, pid),
        clients.http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}) as stream,
    ):
        os.kill(pid, signal.SIGTERM)
        clients.until_ready(503)
        text = stream.read().decode()
    assert text.count("word") == 30
    assert text.endswith("data: [DONE]\n\n")
