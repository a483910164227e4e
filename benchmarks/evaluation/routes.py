"""The three ways to a model that are compared."""

import re
import zlib
from dataclasses import dataclass

import httpx
import openai


@dataclass
class Route:
    client: openai.OpenAI
    model: str
    metrics_url: str = ""  # of the proxy
    _tokens: int = 0

    def ask(self, **request):
        """The answer's message. Raises openai.APIError."""
        answer = self.client.chat.completions.create(model=self.model, **request)
        self._tokens += answer.usage.completion_tokens if answer.usage else 0
        return answer.choices[0].message

    @property
    def tokens(self) -> int:
        """Written so far. An error carries no usage, so the proxy's own count is used, which has those tokens too."""
        if not self.metrics_url:
            return self._tokens
        metrics = httpx.get(self.metrics_url, trust_env=False).text
        return sum(int(float(one)) for one in re.findall(r'_tokens_total\{kind="completion".*\} (\S+)', metrics))


def routes_to(engine_url: str, key: str | None, proxy_url: str) -> dict[str, Route]:
    def client(url: str, key: str | None = None) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0)

    model, metrics = client(proxy_url).models.list().data[0].id, f"{proxy_url}/metrics"
    return {
        "The engine's chat route": Route(client(engine_url.rstrip("/").removesuffix("/v1"), key), model),
        "`/v1`": Route(client(proxy_url), model, metrics),
        "`/agent/v1`": Route(client(f"{proxy_url}/agent"), model, metrics),
    }


def seed_for(*parts: object) -> int:
    """Each request has its own, or all would draw their unlikely tokens at the same places."""
    return zlib.crc32(" ".join(map(str, parts)).encode()) >> 1
