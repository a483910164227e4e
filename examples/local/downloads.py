"""Fetching llama.cpp and a model, once, into a cache outside the checkout."""

import asyncio
import os
from pathlib import Path

import rattler
from huggingface_hub import snapshot_download

from examples.local.convert import convert

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toolcall-proxy"
_DOWNLOAD_SIZES = {"135M": "270 MB", "1.7B": "3.4 GB"}


def conda_programs(name: str, *specs: str, size: str) -> Path:
    """The `bin` folder of an environment with these conda-forge packages."""
    prefix = CACHE / name
    if not (prefix / ".complete").exists():
        print(f"Installing {', '.join(specs)} from conda-forge into {prefix} (about {size}) ...", flush=True)

        async def install() -> None:
            records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
            await rattler.install(records, target_prefix=prefix)

        asyncio.run(install())
        (prefix / ".complete").touch()
    return prefix / "bin"


def llama_server() -> Path:
    return conda_programs("llama.cpp", "llama.cpp * cpu*", size="1 GB") / "llama-server"


def hub_id(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def smollm2(size: str) -> Path:
    target = CACHE / f"SmolLM2-{size}-Instruct.gguf"
    if not target.exists():
        print(f"Downloading {hub_id(size)} from Hugging Face ({_DOWNLOAD_SIZES[size]}) ...", flush=True)
        files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
        folder = Path(snapshot_download(hub_id(size), allow_patterns=files))
        print(f"Converting it to {target} ...", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        convert(folder, target.with_suffix(".part"), target.stem)
        target.with_suffix(".part").rename(target)
    return target
