"""A SmolLM2 model folder to an 8-bit GGUF file. llama.cpp's own converter needs torch; this needs only `gguf`."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Json = dict[str, Any]
Q8 = gguf.GGMLQuantizationType.Q8_0


def convert(folder: Path, target: Path, name: str) -> None:
    config, tokenizer, tokenizer_config = (
        json.loads((folder / file).read_bytes()) for file in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    _describe_model(writer, config)
    _describe_tokenizer(writer, tokenizer)
    writer.add_chat_template(tokenizer_config["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for source_name, weights in _tensors(folder / "model.safetensors"):
        if count := heads.get(source_name.split(".")[-2]):  # llama.cpp wants rotary pairs side by side, not in halves
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        target_name = names.get_name(source_name, try_suffixes=(".weight",))
        if weights.ndim == 1:
            writer.add_tensor(target_name, weights)
        else:
            writer.add_tensor(target_name, gguf.quantize(weights, Q8), raw_dtype=Q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: Json) -> None:
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(len(vocabulary))]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_add_bos_token(False)


def _tensors(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """A safetensors file's bfloat16 tensors, as float32."""
    data = np.memmap(file, mode="r")
    (header_size,) = struct.unpack("<Q", data[:8].tobytes())
    header = json.loads(data[8 : 8 + header_size].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 is converted")
        start, end = (8 + header_size + offset for offset in entry["data_offsets"])
        yield name, (np.asarray(data[start:end]).view("<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])
