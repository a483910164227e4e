"""Load on one proxy, and what it costs that proxy. Linux only, since it reads /proc."""

import asyncio
import json
import re
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.workloads import TOOLS
from examples.local.processes import Server

_STAMP = re.compile(rb"~(\d{16})")
_PATIENCE = 60
_WARM_UP_TOKENS = 25  # these come while other streams are still being opened


class Client(asyncio.Protocol):
    """Does as little as it can, since it shares the cores with the proxy."""

    def __init__(self, base: str) -> None:
        self._line = f"POST {base}/chat/completions HTTP/1.1\r\n".encode()

    def connection_made(self, transport):
        self.transport, self.done = transport, None

    def ask(self, order: str, lags: list[int] | None = None) -> asyncio.Future:
        message = {"role": "user", "content": f"{order} " + "Some more words of the question. " * 60}
        body = json.dumps({"model": "m", "stream": True, "tools": TOOLS, "messages": [message]}).encode()
        head = (
            self._line
            + b"host: localhost\r\ncontent-type: application/json\r\nauthorization: Bearer sk-benchmark-on-loopback-0123456789\r\n"
        )
        self.tokens, self._lags, self._tail, self.done = 0, lags, b"", asyncio.get_running_loop().create_future()
        self.transport.write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))
        return self.done

    def data_received(self, data):
        self.tokens += data.count(b"~")
        if self._lags is not None and self.tokens > _WARM_UP_TOKENS:
            self._lags += (time.monotonic_ns() // 1000 - int(sent) for sent in _STAMP.findall(data))
        self._tail = (self._tail + data[-7:])[-7:]
        if self._tail == b"\r\n0\r\n\r\n" or data.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5")):
            self.connection_lost(None)

    def connection_lost(self, error):
        if self.done and not self.done.done():
            self.done.set_result(self.tokens)


class Load:
    def __init__(self, proxy: Server, backend: Server, base: str = "/v1") -> None:
        self._proxy, self._backend, self._base = proxy, backend, base

    def cpu(self) -> float:
        """Seconds, from each process's own CPU clock."""
        return sum(time.clock_gettime((~pid << 3) | 2) for pid in _family(self._proxy.process.pid))

    def megabytes(self) -> float:
        return (
            sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in _family(self._proxy.process.pid))
            / 256
        )

    async def token(self, streams: int = 100, steps: int = 30) -> tuple[float, float]:
        """µs a token, and kB a stream. All streams get one token, and the next when all have it, so none are merged."""
        idle = self.megabytes()
        async with self._clients(streams) as clients:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._backend.port)
            for client in clients:
                client.ask(f"held {steps + 9}")
            await _until_all_have(clients, 1)
            busy, start = self.megabytes(), self.cpu()
            for step in range(steps):
                writer.write(b"GET /step HTTP/1.1\r\n\r\n")
                await reader.read(4096)
                await _until_all_have(clients, step + 2)
            cost = (self.cpu() - start) / streams / steps * 1e6
            writer.close()
        return cost, (busy - idle) * 1024 / streams

    async def request(self) -> float:
        """µs for a request of 2 kB with 16 tokens."""
        deadline, answers = time.monotonic() + 1, []

        async def repeat(client: Client) -> None:
            while time.monotonic() < deadline and len(answers) < 2000:
                answers.append(await client.ask("burst 16"))

        async with self._clients(8) as clients:
            start = self.cpu()
            await asyncio.gather(*map(repeat, clients))
            cost = (self.cpu() - start) / len(answers) * 1e6
        if set(answers) != {16}:
            raise RuntimeError(f"{self._proxy.url} lost tokens:\n{self._proxy.log[-1000:]}")
        return cost

    async def paced(self, streams: int, tokens: int) -> tuple[int, float, float]:
        """Streams at 50 tokens a second: how many came whole, and a token's median and p99 lag in ms."""
        lags: list[int] = []
        async with self._clients(streams) as clients:
            answers = await asyncio.gather(*(client.ask(f"paced {tokens}", lags) for client in clients))
        lags.sort()
        return answers.count(tokens), lags[len(lags) // 2] / 1000, lags[len(lags) * 99 // 100] / 1000

    @asynccontextmanager
    async def _clients(self, count: int):
        connect = asyncio.get_running_loop().create_connection
        clients = [(await connect(lambda: Client(self._base), "127.0.0.1", self._proxy.port))[1] for _ in range(count)]
        try:
            async with asyncio.timeout(_PATIENCE):
                yield clients
        finally:
            for client in clients:
                client.transport.abort()
            await asyncio.sleep(0.3)  # for the proxy to clean up, outside the next measurement


async def _until_all_have(clients: list[Client], tokens: int) -> None:
    while any(client.tokens < tokens for client in clients):
        await asyncio.sleep(0.002)


def _family(pid: int) -> list[int]:
    children = (
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    )
    return [pid, *(member for child in children for member in _family(child))]
