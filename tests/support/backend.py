"""A scripted mock backend on loopback, which imitates the API and the quirks of each engine.

Each character of a prompt counts as a token, as does each piece of a script. An image counts as IMAGE_TOKENS.
"""

import asyncio
import base64
import json
import re
import secrets
import threading
import uuid
from dataclasses import dataclass, field

import regex
from aiohttp import web

from tests.support import templates

SPECIAL = ("<tool_call>", "</tool_call>", "<think>", "</think>")
BOS, EOS = "<s>", "<|im_end|>"
END_TOKEN = "\3"  # It has a token id, but no text.
IMAGE_TOKENS = 100
PLACEHOLDER = "<|image|>"
TGI_ROUND = 1024
_PLAIN = ("openai", "llama-cpp-python")
_MARKDOWN_IMAGE = re.compile(r"!\[\]\(([^)]*)\)")


@dataclass
class Script:
    """What the backend does for one generation, and how far it got."""

    pieces: list
    finish: str | None = "stop"  # With None, the stream ends without a finish reason.
    pause: float = 0  # The seconds before each piece.
    error: str = ""  # An error event to send after the pieces.
    status: int = 200
    tokens_per_piece: int = 1  # Speculative decoding sends several tokens in one event.
    keep_alives: int = 0  # The comments to send before each piece, each with a further pause.
    garbage: bytes = b""  # Bytes to send after the pieces.
    sent: int = 0
    abandoned: threading.Event = field(default_factory=threading.Event)


def tokens(text):
    return re.findall(r"</?\w+>|[\s\S]{1,3}?(?=<)|[\s\S]{1,3}", text)


class Refused(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def _decoded(url):
    """Return the base64 of a data URL. A real engine would fetch any other URL."""
    assert url.startswith("data:image/"), f"asked to fetch {url}"
    if not base64.b64decode(data := url.partition(",")[2], validate=True).strip(b"\0"):
        raise Refused("Input validation error: invalid image", 422)
    return data


def _is_uuid(text):
    return re.fullmatch("[0-9a-f]{32}", text.replace("-", ""))


class FakeBackend:
    def __init__(
        self,
        engine="vllm",
        *,
        port=0,
        models=("fake",),
        template=templates.TOOLS,
        context=100_000,
        key=None,
        adds_bos=False,
        trims_limit=True,
        tls=None,
        supports_images=False,
        root=None,
        adapters=(),
        server=None,
    ):
        """`server` holds the engine's flags, under the names in its own source."""
        self.supports_images, self.root, self.adapters, self.server = supports_images, root, adapters, server or {}
        self.well, self.loads, self._streams, self._interruptions = True, 0, 0, 0
        self.unload(engine == "ollama" or self.server.get("router"))
        self.engine, self.port, self.models, self.template, self.context = engine, port, models, template, context
        self.key, self.adds_bos, self.trims_limit, self.tls = key, adds_bos, trims_limit, tls
        self.reset()

    def unload(self, really=True):
        self.loaded, self.marker = not really, f"<__media_{secrets.token_hex(4)}__>"

    def reset(self):
        self.scripts = [Script(["Fine."])]
        self.requests, self.headers, self.paths, self.images = [], [], [], []

    def say(self, *texts, **options):
        """Answer the next requests with these texts in turn; the last text repeats."""
        self.scripts = [Script(tokens(text) if isinstance(text, str) else text, **options) for text in texts]
        return self.scripts[0]

    @property
    def prompt(self):
        body = self.requests[-1]
        prompt = body.get("prompt") or body.get("inputs") or body.get("text") or "".join(map(chr, body["token_ids"]))
        return prompt if isinstance(prompt, str) else prompt["prompt_string"]

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _start(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": f"Unauthorized: {request.headers.get('Authorization')}"}, status=401)
        self.paths.append(request.path)
        if self.engine == "llama-cpp-python":
            self._interruptions += self._streams  # A request that waits for the model ends the open stream.
            if not _is_uuid(request.headers.get("X-Request-Id", uuid.uuid4().hex)):
                return web.Response(status=400)
        if self.engine == "tgi" and (request.content_length or 0) > self.server.get("payload_limit", 2_000_000):
            return web.Response(text="Failed to buffer the request body: length limit exceeded", status=413)
        body = await request.json() if request.can_read_body else {}
        routes = {
            "llamacpp": ["/completion"],
            "tgi": ["/generate_stream"],
            "ollama": ["/api/generate"],
            "sglang": ["/v1/completions", "/generate"],
            "vllm": ["/v1/completions", "/inference/v1/generate"],
        }.get(self.engine, ["/v1/completions"])
        base = self.server.get("base", "/v1")  # A hosted API may have its routes under another path.
        path = "/v1" + request.path.removeprefix(base) if request.path.startswith(f"{base}/") else request.path
        try:
            self._admit(request, body, routes)
            if path in routes:
                return await self._generate(request, body)
            if page := (self._pages(body) | self.server.get("pages", {})).get(path):
                return web.json_response(page())
        except Refused as refusal:
            return web.json_response(
                {"error": {"message": str(refusal), "code": refusal.status}}, status=refusal.status
            )
        return web.json_response({"detail": "Not Found"}, status=404)

    def _admit(self, request, body, routes):
        if request.path in ("/health", "/ready") and not self.well:
            raise Refused("unwell", 503)
        if request.path == "/inference/v1/generate":
            if not self.server.get("enable_scale_out"):
                raise Refused("Scale-out endpoints are disabled.", 403)
            if body.get("output_mode") != "text":
                rust = self.server.get("rust_frontend")
                raise Refused("expected `tokens` or `text`" if rust else "Input should be 'tokens' or 'text'")
        if self.engine == "tgi" and request.path == "/generate":
            self._check_tgi_grammar(body["parameters"])
        routed = self.engine == "llamacpp" and ("model" in body or "model" in request.query)
        if not self.loaded and (routed or request.path in routes):
            if request.query.get("autoload") == "false" or not self.server.get("models_autoload", True):
                raise Refused("model is not loaded")
            self.loaded, self.loads = True, self.loads + 1

    def _cards(self):
        owners = {"vllm": "vllm", "llamacpp": "llamacpp", "sglang": "sglang", "llama-cpp-python": "me"}
        owner = "vllm-frontend-rs" if self.server.get("rust_frontend") else owners.get(self.engine, "someone")
        details = {"max_model_len": self.context, "root": self.root} if self.engine in ("vllm", "sglang") else {}
        if self.engine == "llamacpp" and self.loaded:
            details = {"meta": {"n_ctx": self.context}}
        adapters = [{"id": name, "root": f"/adapters/{name}", "parent": self.models[0]} for name in self.adapters]
        return [card | {"owned_by": owner} for card in [*({"id": name, **details} for name in self.models), *adapters]]

    @property
    def _capacity(self):
        """SGLang's capacity is less than its context with a small KV pool, or with EAGLE's draft tokens."""
        return min(self.context, self.server.get("max_total_tokens", self.context)) - self.server.get("draft_tokens", 0)

    def _pages(self, body):
        described = {"chat_template": self.template, "bos_token": BOS, "eos_token": EOS}

        def count(text, special):
            return [0] * (self.adds_bos and special) + [*map(ord, text)]

        def rendered():
            calls = "".join(
                f'<tool_call>\n{{"name": "{call["function"]["name"]}", "arguments": {call["function"]["arguments"]}}}\n</tool_call>'
                for message in body["messages"]
                for call in message.get("tool_calls", ())
            )
            turns = (f"<|{m['role']}|>{m['content']}{calls if 'tool_calls' in m else ''}" for m in body["messages"])
            return f"ENGINE{json.dumps(body['tools']) if 'tools' in body else ''}{''.join(turns)}<|assistant|>"

        def tokenized():
            if not self.supports_images and "image_url" in json.dumps(body.get("messages")):
                raise Refused("fake is not a multimodal model")
            ids = count(
                body["prompt"] if "prompt" in body else rendered(), body.get("add_special_tokens", "prompt" in body)
            )
            return {"count": len(ids), "tokens": ids}

        def spans():
            text = body["inputs"]
            if self.supports_images:
                text = _MARKDOWN_IMAGE.sub(lambda image: _decoded(image[1]) and "x" * IMAGE_TOKENS, text)
            return [
                {"id": id, "start": 0, "stop": 0} for id in count(text, True)
            ]  # Its Python tokenizer has no offsets.

        def rendered_by_tgi():
            if "tools" in body or any("tool_calls" in message for message in body["messages"]):
                return "TGI's own tool no_tool, and its own instruction"
            return rendered()

        return {"/v1/models": lambda: {"data": self._cards()}} | {
            "vllm": {"/tokenize": tokenized, "/detokenize": lambda: {"prompt": "".join(map(chr, body["tokens"]))}}
            | {"/version": lambda: {"version": self.server.get("version", "0.36.0")}}
            | ({"/tokenizer_info": lambda: described} if self.template else {}),
            "sglang": {
                "/tokenize": tokenized,
                "/model_info": lambda: {
                    "tokenizer_path": self.root or "fake",
                    "has_image_understanding": self.supports_images,
                    "preferred_sampling_params": self.server.get("preferred_sampling_params"),
                },
                "/server_info": lambda: self.server | {"max_req_input_len": self._capacity - 6},
            },
            "llamacpp": {
                "/props": lambda: (
                    described
                    | {
                        "default_generation_settings": {"n_ctx": self.context},
                        "modalities": {"vision": self.supports_images},
                        "media_marker": self.marker,
                        "total_slots": self.server.get("total_slots", 1),
                        "models_autoload": self.server.get("models_autoload", True),
                    }
                ),
                "/tokenize": lambda: {"tokens": count(body["content"], body.get("add_special"))},
                "/apply-template": lambda: {"prompt": rendered()},
            },
            "tgi": {
                "/info": lambda: {
                    "router": "text-generation-router",
                    "model_id": self.root or "fake",
                    "model_sha": self.server.get("revision"),
                    "max_input_tokens": self.server.get("max_input_tokens", self.context - 1),
                    "max_total_tokens": self.context,
                    "max_stop_sequences": self.server.get("max_stop_sequences", 4),
                    "version": "3.3.7",
                },
                "/tokenize": spans,
                "/chat_tokenize": lambda: {"templated_text": rendered_by_tgi()},
            },
            "ollama": {
                "/api/version": lambda: {"version": "0.24.0"},
                "/api/ps": lambda: {"models": [{"name": self.models[0], "context_length": self.context}] * self.loaded},
                "/api/show": lambda: {
                    "template": "{{ .Prompt }}",
                    "parameters": self.server.get("parameters", ""),
                    "capabilities": ["completion", *["vision"] * self.supports_images],
                    "model_info": {"tokenizer.ggml.add_bos_token": self.adds_bos},
                },
            },
            "llama-cpp-python": {"/extras/tokenize/count": lambda: {"count": len(count(body["input"], True))}},
            "openai": {},
        }[self.engine]

    async def _generate(self, request, body):
        self.requests.append(body)
        self.headers.append(request.headers)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        if script.status != 200:
            return web.json_response(
                {"error": {"message": script.error}}, status=script.status, headers={"Location": "/elsewhere"}
            )
        try:
            used = self._read_prompt(body)
            limit, kept = self._accept(body, used)
        except Refused as refusal:
            if self.engine == "tgi":
                return web.Response(body=self._frame({"error": str(refusal), "error_type": "validation"}))
            if self.engine == "llama-cpp-python" and body.get("stream"):  # It fails silently after the headers.
                return web.Response(content_type="text/event-stream")
            if request.path == "/generate":
                return web.Response(body=self._frame({"error": {"message": str(refusal), "code": 400}}))
            raise
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Set-Cookie": "replica=1"})
        await response.prepare(request)
        written = script.pieces
        if self.engine == "tgi" and "grammar" in body["parameters"] and len(written) > TGI_ROUND:
            written = written[:TGI_ROUND] * 2  # Each round restarts the grammar.
        elif self._is_masked(body, written):
            written = ["Masked."]
        pieces, said, thinking = written[:limit], [], False
        self._streams, interruptions = self._streams + 1, self._interruptions
        try:
            for piece in pieces:
                for _ in range(script.keep_alives):
                    await response.write(b":\n\n")
                    await asyncio.sleep(script.pause)
                await asyncio.sleep(script.pause)
                if self._interruptions > interruptions:
                    await response.write(self._frame("[DONE]"))
                    return response
                script.sent += 1
                said.append(piece if piece not in SPECIAL or piece in kept else "")
                thinking = (
                    self.engine == "ollama" and body.get("think") is not False and (thinking or piece == "<think>")
                )
                event = self._native(said, body) if request.path == "/generate" else self._token(said[-1], body)
                if body.get("return_token_ids") and not self.server.get("ignores_token_ids"):
                    prompt_ids = [*map(ord, body["prompt"])] if len(said) == 1 else None
                    event["choices"][0] |= {"token_ids": [*map(ord, piece)], "prompt_token_ids": prompt_ids}
                if body.get("stream_options", {}).get("continuous_usage_stats") and self.engine in ("vllm", "sglang"):
                    event["usage"] = {"prompt_tokens": used, "completion_tokens": len(said) * script.tokens_per_piece}
                await response.write(self._frame({"response": "", "thinking": piece} if thinking else event))
                thinking = thinking and piece != "</think>"
            await response.write(script.garbage)
            if script.error:
                await response.write(self._frame({"error": {"message": script.error, "code": 500}}))
            elif script.finish:
                reason = "length" if len(pieces) < len(written) else script.finish
                ending = self._ending(reason, used, len(pieces) * script.tokens_per_piece)
                if body.get("return_token_ids") and reason == "stop":
                    ending[0]["choices"][0]["token_ids"] = [ord(END_TOKEN)]
                if request.path == "/generate":
                    ending = [self._native(said, body, reason, used), "[DONE]"]
                await response.write(b"".join(map(self._frame, ending)))
        except (asyncio.CancelledError, ConnectionError):
            script.abandoned.set()
            raise
        finally:
            self._streams -= 1
        return response

    def _is_masked(self, body, pieces):
        """Whether the request's constraint forbids the script, in one of the ways that an engine does so silently."""
        if self.engine == "vllm":
            plain = "grammar" in body.get("sampling_params", body).get("structured_outputs", ())
            hides_special = self.server.get("version", "0.36.0") >= "0.33" and not self.server.get("guidance")
            return plain and hides_special and any(piece in SPECIAL for piece in pieces)
        if self.engine == "tgi" and (grammar := body["parameters"].get("grammar")):
            text, named = "".join(pieces), {character for character in grammar["value"] if not character.isascii()}
            first_bytes = {character.encode()[0] for character in named}
            shadowed = any(character.encode()[0] in first_bytes for character in set(text) - named)
            return shadowed or not regex.fullmatch(grammar["value"], text, partial=True)
        return False

    def _check_tgi_grammar(self, parameters):
        """The real router also takes some schemas, but compiles them wrongly or crashes."""
        if "grammar" in parameters and self.server.get("disable_grammar_support"):
            raise Refused("Input validation error: grammar is not supported", 422)
        if "grammar" in parameters and parameters["grammar"]["type"] != "regex":
            raise Refused("Input validation error: grammar is not valid", 422)

    def _read_prompt(self, body):
        """Count the prompt's tokens and record its images, each of which needs a marker."""
        marker, images = re.escape(PLACEHOLDER), []
        match self.engine:
            case "llamacpp" if isinstance(body["prompt"], dict):
                marker, images = self.marker, body["prompt"]["multimodal_data"]
            case "ollama":
                marker = r"\[img-(\d+)\]"
                images = [body["images"][int(index)] for index in re.findall(marker, self.prompt)]
            case "tgi" if self.supports_images:
                marker, images = _MARKDOWN_IMAGE, [*map(_decoded, _MARKDOWN_IMAGE.findall(self.prompt))]
            case "sglang":
                images = [*map(_decoded, body.get("image_data", ()))]
            case "vllm":
                images = [_decoded(part["url"]) for part in body.get("content_parts", ())]
        self.images = images
        text, places = re.subn(marker, "", self.prompt) if images else (self.prompt, 0)
        if places != len(images) or (images and not self.supports_images):
            raise Refused(f"{len(images)} images for {places} places")
        return len(text) + IMAGE_TOKENS * len(images)

    def _accept(self, body, used):
        """Validate the request. Return the token limit, and the special tokens that stay in the text."""
        if self.engine == "tgi":
            options = body["parameters"]
            limit = options.get("max_new_tokens")
            if (
                options.get("temperature", 1) <= 0
                or not 0 < options.get("top_p", 0.5) < 1
                or options.get("top_k", 1) < 1
            ):
                raise Refused("Input validation error: a sampling value is out of range")
            self._check_tgi_grammar(options)
            if len(options["stop"]) > (most := self.server.get("max_stop_sequences", 4)):
                raise Refused(f"Input validation error: `stop` supports up to {most} stop sequences.")
            if used + min(limit or 1, TGI_ROUND) > self.context:
                raise Refused(f"Input validation error: `inputs` tokens + `max_new_tokens` must be <= {self.context}.")
            if used > (most := self.server.get("max_input_tokens", self.context)):
                raise Refused(f"Input validation error: `inputs` must have less than {most} tokens. Given: {used}")
            if (limit or 0) > TGI_ROUND:  # TGI runs only full rounds, and none that does not fit.
                limit = min(-(-limit // TGI_ROUND), (self.context - used) // TGI_ROUND) * TGI_ROUND
            return limit or self.context - used, SPECIAL
        if used >= self.context and body.get("truncate", self.engine == "ollama") is False:
            raise Refused("the input length exceeds the context length")
        if self.engine in ("llamacpp", "ollama"):
            limit = body["n_predict"] if self.engine == "llamacpp" else body["options"]["num_predict"]
            return limit if limit > 0 else None, body.get("preserved_tokens", SPECIAL if body.get("raw") else ())
        options, room = body.get("sampling_params", body), self._capacity - used
        if "structural_tag" in options.get("structured_outputs", ()):
            if self.server.get("version", "0.36.0") < "0.12":
                raise Refused("")
            if self.server.get("guidance"):
                raise Refused("Invalid grammar specification: 'triggers'")
        if self.engine == "llama-cpp-python":
            limit = min(body.get("max_tokens", 16) or room, room)
        elif "sampling_params" not in body:
            limit = body.get("max_tokens") or 16
        else:
            limit = (options.get("max_tokens") if self.engine == "vllm" else options.get("max_new_tokens", 128)) or room
        if room <= 0 or limit > (self.context if self.engine == "vllm" and self.trims_limit else room):
            raise Refused(f"This model's maximum context length is {self.context} tokens. However, you requested more.")
        return min(limit, room), SPECIAL if options.get(
            "skip_special_tokens", self.engine not in _PLAIN
        ) is False else ()

    def _native(self, said, body, reason=None, prompt=0):
        """An event of SGLang's native route, which by default repeats all the earlier text."""
        shown = said if not self.server.get("incremental_streaming_output") else [] if reason else said[-1:]
        meta = {"finish_reason": reason and {"type": reason}, "prompt_tokens": prompt, "cached_tokens": 3}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [[-0.5, 1, text] for text in shown]
            meta["output_top_logprobs"] = [[[-0.5, 1, text], [-2.0, 2, "x"]] for text in shown]
        return {"text": "".join(shown), "meta_info": meta | {"completion_tokens": len(said)}}

    def _token(self, text, body):
        top = [
            {"token": text, "logprob": -0.5, "bytes": [*text.encode()]},
            {"token": "x", "logprob": -2.0, "bytes": [120]},
        ]
        match self.engine:
            case "llamacpp":
                probabilities = (
                    {"completion_probabilities": [top[0] | {"id": 1, "top_logprobs": top}]}
                    if body.get("n_probs")
                    else {}
                )
                return {"content": text, "stop": False, "tokens_predicted": 1, **probabilities}
            case "tgi":
                tops = [{"text": entry["token"], "logprob": entry["logprob"]} for entry in top]
                return {
                    "token": tops[0] | {"special": text in (*SPECIAL, EOS)},
                    "top_tokens": tops if body["parameters"].get("top_n_tokens") else [],
                    "details": None,
                }
            case "ollama":
                return {"response": text, "done": False} | (
                    {"logprobs": [top[0] | {"top_logprobs": top}]} if body.get("logprobs") else {}
                )
        logprobs = {"tokens": [text], "token_logprobs": [-0.5], "top_logprobs": [{"x": -2.0, text: -0.5}]}
        if "token_ids" in body:
            logprobs = {"content": [top[0] | {"top_logprobs": top}]}
        wanted = body.get("sampling_params", body).get("logprobs") is not None
        return {"choices": [{"text": text, "finish_reason": None, "logprobs": logprobs if wanted else None}]}

    def _ending(self, reason, prompt, completion):
        match self.engine:
            case "llamacpp":
                counts = {
                    "tokens_evaluated": prompt,
                    "tokens_predicted": completion,
                    "tokens_cached": 999,
                    "id_slot": self.server.get("total_slots", 1) - 1,
                    "timings": {"cache_n": 3},
                }
                stop_type = {"length": "limit", "stop": "eos"}.get(reason, reason)
                return [{"content": "", "stop": True, "stop_type": stop_type, **counts}]
            case "tgi":
                details = {
                    "finish_reason": "eos_token" if reason == "stop" else reason,
                    "generated_tokens": completion,
                    "input_length": prompt,
                }
                return [{"token": {"text": "<|eos|>" if reason == "stop" else "", "special": True}, "details": details}]
            case "ollama":
                return [
                    {
                        "response": "",
                        "done": True,
                        "done_reason": reason,
                        "prompt_eval_count": prompt,
                        "eval_count": completion,
                    }
                ]
            case "llama-cpp-python":
                return [{"choices": [{"text": "", "finish_reason": reason}]}, "[DONE]"]
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "prompt_tokens_details": {"cached_tokens": 3},
        }
        return [{"choices": [{"text": "", "finish_reason": reason}]}, {"choices": [], "usage": usage}, "[DONE]"]

    def _frame(self, event):
        text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
        return (f"{text}\n" if self.engine == "ollama" else f"data: {text}\n\n").encode()
