"""A light backend in vLLM's shape, run as a process of its own so that it can be killed."""

import asyncio
import contextlib
import json
import re
import sys

from aiohttp import web

from tests.faults import scripts
from tests.support import templates

_PAUSE = 0.25  # before each piece; with short streams, 1,000 clients would only test a saturated processor
_FLOOD_PIECES = 4000  # of 16 kB: far more than the sockets between here and a client hold


def _event(text: str, finish: str | None = None) -> bytes:
    return b"data: %b\n\n" % json.dumps({"choices": [{"text": text, "finish_reason": finish}]}).encode()


class Backend:
    def __init__(self) -> None:
        self._open: set[str] = set()
        self._retried: set[str] = set()  # The marks of the requests whose first retry has been cut.
        self._released = asyncio.Event()

    def application(self) -> web.Application:
        def page(content):
            async def handle(_: web.Request) -> web.Response:
                return web.json_response(content())

            return handle

        card = {"id": "scripted", "owned_by": "vllm", "max_model_len": 100_000}
        app = web.Application(client_max_size=1 << 27)  # An endless answer that is resumed comes back in the prompt.
        app.router.add_get("/v1/models", page(lambda: {"data": [card]}))
        app.router.add_get("/tokenizer_info", page(lambda: {"chat_template": templates.TOOLS}))
        app.router.add_post("/v1/completions", self._complete)
        # These two are for the run itself.
        app.router.add_get("/open", page(lambda: [*self._open]))
        app.router.add_post("/release", page(self._release))
        return app

    def _release(self) -> None:
        self._released.set()
        self._released = asyncio.Event()

    async def _finish_turn(self, request: web.Request, body: dict, mark: str, begun: str) -> web.StreamResponse:
        """Give an answer without a call, or meet the warming request that follows it with the prompt's fault."""
        fault = re.search(r"warming=(\w+)", body["prompt"])[1] if body["max_tokens"] == 1 else "none"
        if fault == "status_500":
            return web.Response(status=500)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._open.add(mark)
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                if fault == "stall":
                    await asyncio.Event().wait()
                if fault != "cut":
                    text = "x" if begun else f"<think>Hm.</think>{scripts.final_answer(mark)}"
                    event = {"choices": [{"text": text, "finish_reason": "stop"}], "usage": {"prompt_tokens": 1}}
                    await response.write(f"data: {json.dumps(event)}\n\n".encode())
        finally:
            self._open.discard(mark)
        return response

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        script, mark = re.search(r"script=(\w+) mark=(\w+)", body["prompt"]).groups()
        begun = body["prompt"].partition("<|im_start|>assistant\n")[2]
        if script == "final":
            return await self._finish_turn(request, body, mark, begun)
        is_retry = "seed" in body  # The clients send no seed, and the proxy gives each retry its own.
        try:
            pieces = scripts.pieces(script, mark, begun, is_retry)
        except ValueError as error:
            # The endless text of the `deaf` script is refused here, since resuming it would never end.
            return web.Response(status=500 if script == "deaf" else 400, text=str(error)[:200])
        middle = scripts.MIDDLE
        if script == "cut_always" or (script == "abandoned_then_cut" and is_retry and mark not in self._retried):
            script, middle = "cut", 1
            self._retried.add(mark)
        elif script in scripts.BREAKS and begun:
            script = "answer"
        if script == "status_500":
            return web.Response(status=500, body=b"<html>\xff\xfe Internal Server Error")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._open.add(mark)
        try:
            with contextlib.suppress(ConnectionError):
                await self._play(script, mark, pieces[:middle], pieces[middle:], request, response)
        finally:
            self._open.discard(mark)
        return response

    async def _play(
        self,
        script: str,
        mark: str,
        before: list[str],
        after: list[str],
        request: web.Request,
        response: web.StreamResponse,
    ) -> None:
        async def say(pieces: list[str]) -> None:
            for piece in pieces:
                await asyncio.sleep(_PAUSE)
                await response.write(_event(piece))

        async def linger(until: asyncio.Event) -> None:
            """Comments keep the proxy's timeout from ending the stream, so that only a hang-up does."""
            while not until.is_set():
                await response.write(b": waiting\n\n")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(until.wait(), 1)

        released, never = self._released, asyncio.Event()
        if script == "silence":
            await never.wait()
        await response.prepare(request)
        if script == "leave_early":
            await linger(never)
        if script == "deaf":
            for number in range(_FLOOD_PIECES):  # numbered, since /agent would end a loop
                await response.write(_event(f"{mark}{number:04}" * 1200))
            await linger(never)
        await say(before)
        match script:
            case "held":
                await linger(released)
            case "leave":
                await linger(never)
            case "stall":
                await never.wait()
            case "cut":
                return
            # After these three the answer goes on, so a proxy that overlooked the fault would report success.
            case "bad_event":
                await response.write(b'data: {"choices": [{"te\xff\x00\n\n')
            case "bad_http":
                request.transport.write(b"not a chunk's length\r\n")
            case "error_event":
                await response.write(b'data: {"error": {"message": "out of memory", "code": 500}}\n\n')
        await say(after)
        usage = b'data: {"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 10}}\n\n'
        await response.write(_event("", "length" if script == "limit" else "stop") + usage + b"data: [DONE]\n\n")


if __name__ == "__main__":
    web.run_app(
        Backend().application(),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        backlog=4096,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )
