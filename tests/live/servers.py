import os
import subprocess
from contextlib import contextmanager

from examples.local import downloads, processes

THRIFTY = "--ctx-size", 1024, "--parallel", 1, "--threads", 1


@contextmanager
def ollama(home, **modelfiles):
    """A real Ollama with these models, none of them loaded."""
    port = processes.free_port()
    with processes.running([_ollama(), "serve"], port, "/api/version", _ollama_environment(home, port)) as server:
        for name, modelfile in modelfiles.items():
            ollama_create(server, home, name, modelfile)
        yield server


def ollama_create(server, home, name, modelfile):
    (home / "Modelfile").write_text(f"{modelfile}\nPARAMETER num_thread 1\n")
    command = [_ollama(), "create", name, "-f", home / "Modelfile"]
    subprocess.run(command, env=_ollama_environment(home, server.port), check=True, capture_output=True)


def _ollama():
    return downloads.conda_programs("ollama", "ollama ==0.24.0 cpu*", size="80 MB") / "ollama"


def _ollama_environment(home, port):
    return os.environ | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
