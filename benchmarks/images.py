"""What one image costs a worker, from the client's bytes to the backend's. Linux only, since it reads /proc.

python -m benchmarks.images [MEGABYTES]
"""

import base64
import json
import random
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from examples.local import processes
from tests.support.backend import FakeBackend
from tests.support.pictures import APIS, RED, VISION_TEMPLATE, image
from tests.support.proxy import Clients

ENGINES = "llamacpp", "vllm", "sglang", "tgi", "ollama"
_SERVER = {"enable_scale_out": True, "payload_limit": 1 << 26}
_REQUESTS = 9


def ask(clients, api, data):
    body = {"input" if api == "responses" else "messages": [{"role": "user", "content": [image(data, api)]}]}
    path = "/v1/chat/completions" if api == "chat" else f"/v1/{api}"
    clients.http.post(path, json=body | {"max_tokens": 9, "store": False}).raise_for_status()


def memory(pid, field):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def measure(engine, api, data, folder):
    """The median CPU ms, and the bytes by which the first request raised the peak of a new worker."""
    with (
        FakeBackend(engine, supports_images=True, server=_SERVER) as backend,
        processes.proxy("--backend-url", backend.url, "--chat-template", folder) as server,
    ):
        clients, pid, costs = Clients(server.url), server.process.pid, []
        ask(clients, api, RED)
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
        before = memory(pid, "VmRSS")
        for _ in range(_REQUESTS):
            began = time.clock_gettime((~pid << 3) | 2)  # that process's CPU clock
            ask(clients, api, data)
            costs.append((time.clock_gettime((~pid << 3) | 2) - began, memory(pid, "VmHWM") - before))
            assert backend.images == [data]
            backend.reset()
    return 1000 * statistics.median(seconds for seconds, _ in costs), costs[0][1]


def reference(data):
    """CPU ms for the standard library to read such a request, check its base64 and write it again."""
    body, costs = json.dumps({"data": data}).encode(), []
    for _ in range(_REQUESTS):
        began = time.process_time()
        base64.b64decode((read := json.loads(body))["data"], validate=True)
        json.dumps(read).encode()
        costs.append(time.process_time() - began)
    return 1000 * statistics.median(costs)


def main(megabytes="5"):
    size = int(float(megabytes) * 1e6)
    data = base64.b64encode(base64.b64decode(RED)[:8] + random.Random(0).randbytes(size - 8)).decode()
    print(f"| Engine | {' | '.join(APIS)} |\n|{' --- |' * (len(APIS) + 1)}")
    with TemporaryDirectory() as folder:
        Path(folder, "tokenizer_config.json").write_text(
            json.dumps({"chat_template": VISION_TEMPLATE, "bos_token": "<s>"})
        )
        for engine in ENGINES:
            costs = (measure(engine, api, data, folder) for api in APIS)
            print(f"| {engine} | {' | '.join(f'{ms:.0f} ms, {peak / size:.1f}×' for ms, peak in costs)} |", flush=True)
    print(f"\nThe standard library's json and base64 alone: {reference(data):.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
