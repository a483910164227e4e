"""A scripted engine core for vLLM's Rust front end, which masks tokens with the real xgrammar.

It speaks the msgpack protocol of `vllm/v1/engine`. The vocabulary has one token for each byte, and the markers of the
tool-call format are special tokens, as they are in gpt-oss and Gemma 4.
"""

import json
import re
import sys
import threading
from dataclasses import dataclass, field
from unittest.mock import MagicMock, patch

import msgspec
import tvm_ffi  # noqa: F401  It must be imported first, so that it does not take the mock below for torch.
import zmq

from tests.support import templates

# xgrammar imports these two, but needs neither to compile a grammar or to match tokens.
with patch.dict(sys.modules, torch=MagicMock(), transformers=MagicMock()):
    import xgrammar

CONTEXT = 4096
SPECIAL = ("<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>")
EOS = 256
_BYTES = [bytes([byte]) for byte in range(256)]
_ADD = b"\0"
_STOP, _LENGTH, _ERROR = 0, 1, 3
_READY = {
    **dict.fromkeys(("world_size", "data_parallel_size", "tensor_parallel_size", "pipeline_parallel_size"), 1),
    **dict.fromkeys(("max_model_len", "max_num_batched_tokens", "num_gpu_blocks"), CONTEXT),
    "decode_context_parallel_size": 1,
    "data_parallel_rank": 0,
    "block_size": 16,
    "max_num_seqs": 8,
    "dp_stats_address": None,
    "dtype": "float32",
    "vllm_version": "0.36.0",
    "instance_id": "scripted",
    "supports_lora": False,
    "max_loras": 0,
}


def write_model(folder):
    """Write the files that the front end reads. Byte-level BPE spells an unprintable byte as a letter from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    files = {
        "config.json": {"model_type": "llama", "vocab_size": 256 + len(SPECIAL), "eos_token_id": EOS},
        "tokenizer_config.json": {"chat_template": templates.TOOLS, "eos_token": SPECIAL[0]},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": id, "content": text, **flags} for id, text in enumerate(SPECIAL, EOS)],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def encode(text, special=SPECIAL):
    pieces = re.split(f"({'|'.join(map(re.escape, special))})", text)
    return [id for piece in pieces for id in ([EOS + special.index(piece)] if piece in special else piece.encode())]


def matcher_for(structured_outputs, special=SPECIAL):
    """From 0.33, vLLM hides the special tokens from a plain grammar, and shows them to a structural tag."""
    tag = structured_outputs.get("structural_tag")
    vocabulary = [*_BYTES, *(text.encode() if tag else b"" for text in special)]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[EOS]))
    compiled = compiler.compile_structural_tag(tag) if tag else compiler.compile_grammar(structured_outputs["grammar"])
    return xgrammar.GrammarMatcher(compiled)


@dataclass
class Generation:
    """What the model tries to write for one request, and what became of it."""

    text: str
    tokens_per_step: int = 1
    pause: float = 0  # The seconds between two steps.
    sampling: dict = field(default_factory=dict)
    masked: str | None = None  # The first token that the grammar forbade. The generation then ends with an error.
    aborted: threading.Event = field(default_factory=threading.Event)


class Engine:
    def __init__(self, handshake_port):
        self._address, self._scripts = f"tcp://127.0.0.1:{handshake_port}", []
        self._closed, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)

    def say(self, text, **options):
        """Answer the next request with this text."""
        self._scripts.append(generation := Generation(text, **options))
        return generation

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join(5)

    def _run(self):
        context = zmq.Context()

        def connect(kind, address):
            socket = context.socket(kind)
            socket.identity = b"\0\0"  # The engine's index.
            socket.connect(address)
            return socket

        handshake, role = connect(zmq.DEALER, self._address), {"local": False, "headless": True}
        handshake.send(msgspec.msgpack.encode({"status": "HELLO", **role}))
        addresses = msgspec.msgpack.decode(handshake.recv())["addresses"]
        inputs, outputs = connect(zmq.DEALER, addresses["inputs"][0]), connect(zmq.PUSH, addresses["outputs"][0])
        inputs.send(msgspec.msgpack.encode(_READY))
        handshake.send(msgspec.msgpack.encode({"status": "READY", **role}))
        while not self._closed.is_set():
            if inputs.poll(50):
                kind, payload, *_ = inputs.recv_multipart()
                if kind == _ADD:
                    self._generate(msgspec.msgpack.decode(payload), inputs, outputs)
        context.destroy(linger=0)

    def _generate(self, request, inputs, outputs):
        """Serve one request to its end. The tests send one at a time, so any further input aborts it."""
        generation = self._scripts.pop(0) if self._scripts else Generation("Fine.")
        generation.sampling = sampling = request[3]
        matcher = sampling.get("structured_outputs") and matcher_for(sampling["structured_outputs"])
        ids = [*encode(generation.text), EOS][: sampling["max_tokens"]]
        for at in range(0, len(ids), generation.tokens_per_step):
            if inputs.poll(generation.pause * 1000):
                generation.aborted.set()
                return
            step = ids[at : at + generation.tokens_per_step]
            finish = None if at + len(step) < len(ids) else _STOP if step[-1] == EOS else _LENGTH
            if masked := next((id for id in step if matcher and not matcher.accept_token(id)), None):
                generation.masked, step, finish = SPECIAL[masked - EOS] if masked >= EOS else chr(masked), [], _ERROR
            finished = None if finish is None else [request[0]]
            outputs.send(
                msgspec.msgpack.encode([0, [[request[0], step, None, None, finish]], None, 0.0, None, finished])
            )
            if finished:
                return
