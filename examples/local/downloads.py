"""Fetching llama.cpp and a model, once, into a cache outside the checkout."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import rattler
from huggingface_hub import hf_hub_download

from examples.local.convert import convert, convert_projector

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toolcall-proxy"
GRANITE, SMOLVLM = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
_FURTHER_FILES = {GRANITE: ["chat_template.jinja"], SMOLVLM: ["preprocessor_config.json"], SMOLLM2: []}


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


def smollm2() -> Path:
    return _converted(SMOLLM2, "270 MB", {"": convert})[0]


def granite() -> Path:
    """The smallest model here that calls tools unaided."""
    return _converted(GRANITE, "710 MB", {"": convert})[0]


def smolvlm() -> list[Path]:
    """A model that supports images, and its projector."""
    return _converted(SMOLVLM, "520 MB", {"": convert, "-projector": convert_projector})


def _converted(model: str, size: str, converters: dict[str, Callable[[Path, Path], None]]) -> list[Path]:
    """A GGUF file from each converter, with its key at the end of the name."""
    targets = {CACHE / f"{model.partition('/')[2]}{part}.gguf": converter for part, converter in converters.items()}
    if missing := [target for target in targets if not target.exists()]:
        print(f"Downloading {model} from Hugging Face ({size}) ...", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as folder:  # the weights are of no use once converted
            for name in _FILES + _FURTHER_FILES[model]:  # by name, since a hub's listing can fail where its files come
                hf_hub_download(model, name, local_dir=folder)
            for target in missing:
                print(f"Converting it to {target} ...", flush=True)
                targets[target](Path(folder), target.with_suffix(".part"))
                target.with_suffix(".part").rename(target)
    return [*targets]
