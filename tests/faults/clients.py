"""Sending one request, misbehaving as its script says, and judging how it ended."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable

import aiohttp

from tests.faults import scripts
from tests.faults.apis import APIS, Answer, error_name
from tests.faults.cluster import PATIENCE, Cluster

RIGHT = "right answer"
HUNG_UP = "the proxy hung up on the backend"
UNFIXED = "event malformed_tool_call"
DEADLINE = 60  # seconds for one request
_BACK_OFF = 1  # as the proxy's Retry-After asks

# How each script ends when no outage interferes.
EXPECTED = {
    "answer": RIGHT,
    "held": RIGHT,
    "silence": "504 backend_timeout",
    "stall": "event backend_timeout",
    "cut_always": "event backend_stream_broken",
    "status_500": "502 backend_error",
    "abandoned_always": UNFIXED,
    "limit": "event tool_call_cut",
}
EXPECTED |= dict.fromkeys(scripts.BREAKS | scripts.BAD_CALLS | scripts.INVALID_CALLS, RIGHT)
EXPECTED |= dict.fromkeys(scripts.CLIENT_FAULTS, HUNG_UP)
_OUTAGE_CODES = {
    "kill": ("backend_stream_broken", "backend_error", "backend_unreachable", "model_not_ready"),
    "roll": ("shutting_down", "model_not_ready"),
}


class Violation(Exception):
    pass


class Clients:
    def __init__(self, cluster: Cluster, session: aiohttp.ClientSession) -> None:
        self._cluster, self._session = cluster, session
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by cause (a script, or an outage) and outcome
        self.retries: Counter[str] = Counter()
        self.outlived = 0  # right answers under /agent that met a killed backend
        self.violations: list[str] = []

    async def request(self, number: int, script: str, replica: int, midway: Callable[[], None] = lambda: None) -> None:
        """`midway` is called when the first of the call's arguments have come."""
        began, mark = time.monotonic(), f"m{number:08}"
        try:
            async with asyncio.timeout(DEADLINE):
                outcome = await self._exchange(number, script, mark, replica, midway)
            outages = self._cluster.outages_since(began, replica)
            verified = scripts.is_verified(script, number)
            if "kill" in outages and outcome == UNFIXED and _kill_interrupts_the_last_retry(script, verified):
                cause = "during a kill"
            elif "roll" in outages and outcome == UNFIXED and script in scripts.BAD_CALLS:
                cause = "during a roll"  # The shutdown ended a retry, which leaves the call as it was.
            else:
                if verified and EXPECTED[script] in (RIGHT, UNFIXED) and "kill" in outages:
                    outages.remove("kill")  # Otherwise, requests under /agent must survive a backend's crash.
                    self.outlived += outcome == RIGHT
                cause = _cause(script, outcome, outages)
        except (Violation, aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            cause, outcome = script, "VIOLATION"
            self.violations.append(f"{mark} ({script}, replica {replica + 1}): {error!r}")
        self.outcomes[cause, outcome] += 1
        if outcome.startswith("503"):
            await asyncio.sleep(_BACK_OFF)

    async def _exchange(self, number: int, script: str, mark: str, replica: int, midway: Callable[[], None]) -> str:
        api, answer = APIS[number % len(APIS)], Answer()
        path = "/agent" * scripts.is_verified(script, number) + api.path
        arguments = scripts.invalid_arguments(mark) if script == "invalid" else scripts.arguments(mark)
        sending = self._post(replica, path, api.body(f"script={script} mark={mark}"))
        try:
            response = await asyncio.wait_for(sending, 2 if script == "leave_early" else None)
        except TimeoutError:
            return await self._hang_up(mark)
        async with response:
            if response.status != 200:
                return f"{response.status} {error_name((await response.json())['error'])}"
            if script == "deaf":
                return await self._stop_reading(response, mark)
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                had_arguments = bool(answer.arguments)
                api.read(json.loads(line[6:]), answer)
                own_arguments = arguments.startswith(answer.arguments)
                if not (own_arguments and scripts.text(mark).startswith(answer.text)):
                    raise Violation(f"text that is not this request's: {answer}")
                if answer.arguments and not had_arguments:
                    midway()
                    if script == "leave":
                        response.close()
                        return await self._hang_up(mark)
        if answer.name and path.startswith("/agent") and answer.arguments != arguments:
            raise Violation(f"half a call under verified delivery: {answer}")
        if answer.error and not answer.finished:
            return f"event {answer.error}"
        if answer != Answer(scripts.text(mark), "weather", arguments, finished=True):
            raise Violation(f"neither a right answer nor an error: {answer}")
        return RIGHT

    async def _post(self, replica: int, path: str, body: dict) -> aiohttp.ClientResponse:
        began = time.monotonic()
        try:
            return await self._session.post(self._cluster.replicas[replica].url + path, json=body)
        except aiohttp.ClientConnectionError as error:
            if "roll" not in self._cluster.outages_since(began, replica):
                raise
            # A server that stops listening also drops the connections that it has not yet read from.
            refused = isinstance(error, aiohttp.ClientConnectorError)
            self.retries["refused" if refused else "closed before any answer"] += 1
            return await self._post(0, path, body)

    async def _stop_reading(self, response: aiohttp.ClientResponse, mark: str) -> str:
        await asyncio.sleep(PATIENCE)
        await self._hang_up(mark)
        try:
            rest = await response.read()
        except aiohttp.ClientError:
            return HUNG_UP  # and on this client, in a way that it cannot take for a whole answer
        answer = Answer()
        api = next(api for api in APIS if response.url.path.endswith(api.path))
        for line in rest.splitlines():
            if line.startswith(b"data: {"):
                api.read(json.loads(line[6:]), answer)
        if not answer.error:
            raise Violation("a stream that was not read ended cleanly")
        return f"event {answer.error}"

    async def _hang_up(self, mark: str) -> str:
        """Waits until the backend's stream is closed. These scripts never end it themselves."""
        while mark in await self.backend_streams():
            await asyncio.sleep(0.5)
        return HUNG_UP

    async def backend_streams(self) -> list[str]:
        while True:
            try:
                async with self._session.get(f"{self._cluster.backend.url}/open") as response:
                    return await response.json()
            except aiohttp.ClientError:  # it has been killed, and will be back
                await asyncio.sleep(0.5)


def _kill_interrupts_the_last_retry(script: str, verified: bool) -> bool:
    """A call gets two retries, and a broken stream spends one. Only /agent waits for the backend for the second."""
    return script == "abandoned_then_cut" or (script == "abandoned" and not verified)


def _cause(script: str, outcome: str, outages: set[str]) -> str:
    """What explains the outcome. An error that nothing explains is a violation, however clear it is."""
    # On a busy machine, timing decides whether a fault comes before the headers (a status) or after (an event).
    wanted = EXPECTED[script]
    expected = outcome in (wanted, wanted.replace("event", "502"), wanted.replace("504", "event"))
    for outage in sorted(outages):
        # An outage closes backend streams too, so then a hang-up proves nothing.
        if outcome == HUNG_UP or (not expected and outcome.partition(" ")[2] in _OUTAGE_CODES[outage]):
            return f"during a {outage}"
    if not expected:
        raise Violation(f"ended in {outcome!r}")
    return script
