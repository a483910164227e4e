"""A scripted model behind vLLM's routes, with a context that really fills, and a process that can go away.

A script is a generator: it yields each answer, and is sent the next prompt. Where a prompt has begun the answer, the
model writes only the rest of it. A digit is a token, as in many tokenizers, and so are four other characters. Agents
count four digits to a token, so numbers overflow the context before they notice.
"""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import templates
from tests.support.turns import Meant
from toolcall_proxy.templates.escaping import JOINER

NAME = "scripted/model-1"
CONTEXT = 131_072
SUMMARY = "<state_snapshot>The work is half done. SUMMARY-OF-THE-PAST</state_snapshot>"
_ASKS_FOR_SUMMARY = re.compile(
    "CONTEXT CHECKPOINT COMPACTION|create a detailed summary of|<state_snapshot> XML|summarization assistant|anchored summary",
    re.IGNORECASE,
)


def tokens(text):
    return re.findall(r"\d|\D{1,4}", text)


def offers_tools(prompt):
    """Whether this request belongs to the agent's main loop. Side requests ask for a title and the like."""
    return ("<|im_start|>tools" in prompt or "<tools>" in prompt) and "memory extraction subagent" not in prompt


@dataclass
class Crash:
    """The backend dies after this much of an answer."""

    text: str
    seconds: float


class Thought(str):
    """The model stops after this text, with its reasoning still open."""


def _continuation(prompt, answer):
    begun = prompt.rpartition("<|im_start|>assistant\n")[2].replace(JOINER, "")
    if begun == "<think>\n":
        return answer if isinstance(answer, Thought) else f"Let me see.\n</think>\n{answer}"
    return Meant(answer).after(begun.rpartition("</think>")[2].lstrip("\n"))


class Model:
    def __init__(self, template=templates.TOOLS):
        self.template = template
        self.generations = []  # Each prompt with the text generated for it, which is None for cache warming.
        self.port, self.prompts, self.summaries, self.overflows, self.cuts = 0, [], 0, 0, 0
        self.failure, self.finished, self._script, self._timer = None, False, None, None
        self.pause = 0  # seconds between two events
        self._lock = threading.Lock()
        self._start()
        self.url = f"http://127.0.0.1:{self.port}"

    def follow(self, script):
        self._script, self._started, self.finished = script, False, False

    def go_down(self, seconds):
        self._stop()
        self._timer = threading.Timer(seconds, self._start)
        self._timer.start()

    def close(self):
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        self._stop()

    def answer(self, prompt):
        self.prompts.append(prompt)
        if _ASKS_FOR_SUMMARY.search(prompt):
            self.summaries += 1
            return SUMMARY
        if not offers_tools(prompt):
            return "Nothing to add."
        with self._lock:
            try:
                started, self._started = self._started, True
                return self._script.send(prompt if started else None)
            except StopIteration:
                pass
            except AssertionError as failure:
                self.failure = failure
            self.finished = True
            return "All done."

    def _start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.model, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _stop(self):
        self._server.shutdown()
        self._server.socket.close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        pages = {
            "/health": {},
            "/v1/models": {"data": [{"id": NAME, "owned_by": "vllm", "max_model_len": CONTEXT}]},
            "/tokenizer_info": {"chat_template": self.server.model.template, "eos_token": "<|im_end|>"},
        }
        self._send(200 if self.path in pages else 404, pages.get(self.path, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model, used = self.server.model, len(tokens(body.get("prompt", "")))
        if "prompt" not in body:  # The proxy probes whether the model supports images.
            self._send(400, {"error": {"message": f"{NAME} is not a multimodal model", "code": 400}})
        elif self.path == "/tokenize":
            self._send(200, {"count": used})
        elif used >= CONTEXT:
            model.overflows += 1
            message = f"This model's maximum context length is {CONTEXT} tokens. However, your request has {used}."
            self._send(400, {"error": {"message": message, "code": 400}})
        else:
            with suppress(ConnectionError):  # the proxy may have heard enough
                self._generate(
                    model,
                    body["prompt"],
                    used,
                    min(body["max_tokens"], CONTEXT - used),
                    is_warming=body["max_tokens"] == 1,
                )

    def _generate(self, model, prompt, used, limit, *, is_warming):
        answer = "" if is_warming else model.answer(prompt)
        pieces = tokens(_continuation(prompt, answer.text if isinstance(answer, Crash) else answer))
        cut, pieces = len(pieces) > limit, pieces[:limit]
        model.cuts += cut and not is_warming
        model.generations.append((prompt, None if is_warming else "".join(pieces)))
        step = len(pieces) // 50 + 1
        events = [{"choices": [{"text": "".join(pieces[at : at + step])}]} for at in range(0, len(pieces), step)]
        if not isinstance(answer, Crash):
            events.append({"choices": [{"text": "", "finish_reason": "length" if cut else "stop"}]})
            events.append({"choices": [], "usage": {"prompt_tokens": used, "completion_tokens": len(pieces)}})
        self._send(200, "", "text/event-stream")
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            time.sleep(model.pause)
        if isinstance(answer, Crash):
            model.go_down(answer.seconds)

    def _send(self, status, body, type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", type)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())
