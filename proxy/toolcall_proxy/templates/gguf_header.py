"""Reads the chat template and the special tokens in a GGUF file's header, with llama.cpp's `gguf` package.

That package builds several numpy arrays for each token, which takes seconds and hundreds of megabytes. This file
therefore runs itself as a child process, which holds up no stream and gives its memory back.
"""

import functools
import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

_MAGIC = b"GGUF"
_one_child_at_a_time = threading.Lock()


def is_gguf(path: Path) -> bool:
    """Judge by the content, since Ollama's files have no suffix."""
    try:
        if not path.is_file():  # Reading from a pipe would consume its text.
            return False
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def tokenizer_config(path: Path) -> dict[str, Any]:
    """Return the header's values under the keys of a tokenizer_config.json. Raises ValueError if it is damaged."""
    status = path.stat()
    with _one_child_at_a_time:
        config: dict[str, Any] = json.loads(_read_in_child(path.resolve(), (status.st_size, status.st_mtime_ns)))
    return config


@functools.lru_cache(maxsize=64)
def _read_in_child(path: Path, _version: object) -> bytes:
    # With -P, the files beside this one do not hide modules of the same name.
    command = [sys.executable, "-P", __file__, str(path)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(last_line or f"the reader ended with status {child.returncode}")
    return child.stdout


def _read(path: str) -> dict[str, Any]:
    import gguf
    import numpy

    class HeaderReader(gguf.GGUFReader):
        def __setattr__(self, name: str, value: Any) -> None:
            """Keep the mapped file as a plain array, which is four times as quick to slice as a numpy.memmap."""
            super().__setattr__(name, numpy.asarray(value) if name == "data" else value)

        def _build_tensors(self, *_: Any) -> None:
            """Skip the weights, which may be cut off or of a type that the package lacks. It has no switch for this."""

    fields, keys = HeaderReader(path).fields, gguf.Keys.Tokenizer

    def value(key: str) -> Any:
        return fields[key].contents() if key in fields else None

    def token(index: int | None) -> Any:
        tokens = fields.get(keys.LIST)
        return tokens.contents(index) if tokens and index is not None and 0 <= index < len(tokens.data) else None

    kinds = enumerate(value(keys.TOKEN_TYPE) or ())
    tool_template = value(keys.CHAT_TEMPLATE_N.format(name="tool_use"))
    return {
        "chat_template": {"default": value(keys.CHAT_TEMPLATE), "tool_use": tool_template},
        "bos_token": token(value(keys.BOS_ID)),
        "eos_token": token(value(keys.EOS_ID)),
        "additional_special_tokens": [token(index) for index, kind in kinds if kind == gguf.TokenType.CONTROL],
    }


if __name__ == "__main__":
    json.dump(_read(sys.argv[1]), sys.stdout)
