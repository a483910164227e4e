"""A SmolLM2, Granite or SmolVLM folder to GGUF files. llama.cpp's own converter needs torch; this needs only `gguf`."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Json = dict[str, Any]
Tensors = Iterator[tuple[str, np.ndarray]]
Q8 = gguf.GGMLQuantizationType.Q8_0

_VISION = ("model.vision_model.", "model.connector.")


def convert(folder: Path, target: Path) -> None:
    """The language model, in 8 bits."""
    config, tokenizer_config = _read(folder / "config.json"), _read(folder / "tokenizer_config.json")
    config = config.get("text_config", config)
    granite = "granite" in config["model_type"]
    writer = gguf.GGUFWriter(target, "granite" if granite else "llama")
    writer.add_name(target.stem)
    _describe_model(writer, config)
    if granite:
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    writer.add_tokenizer_pre("dbrx" if granite else "smollm")
    _describe_tokenizer(writer, _read(folder / "tokenizer.json"), tokenizer_config)
    writer.add_chat_template(tokenizer_config.get("chat_template") or (folder / "chat_template.jinja").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source_name, weights in _as_llama(_tensors(folder), config):
        name = names.get_name(source_name, try_suffixes=(".weight",))
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, Q8), raw_dtype=Q8)
    _write(writer)


def convert_projector(folder: Path, target: Path, side: int = 256) -> None:
    """SmolVLM's vision encoder, shrunk for a CPU: 32 bits, and one tile of `side` pixels in place of many of 512."""
    config, preprocessor = _read(folder / "config.json"), _read(folder / "preprocessor_config.json")
    vision, writer = config["vision_config"], gguf.GGUFWriter(target, "clip")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(side)
    writer.add_vision_preproc_image_size(side)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean(preprocessor["image_mean"])
    writer.add_vision_image_std(preprocessor["image_std"])
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    grid, step = vision["image_size"] // vision["patch_size"], vision["image_size"] // side
    for name, weights in _tensors(folder):
        if "position_embedding" in name:
            weights = weights.reshape(grid, grid, -1)[::step, ::step].reshape(-1, weights.shape[-1])
        if name.startswith(_VISION):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weights)
    _write(writer)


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


def _describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: Json, config: Json) -> None:
    added, merges, types = tokenizer["added_tokens"], tokenizer["model"]["merges"], gguf.TokenType
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    kinds = {token["id"]: types.CONTROL if token["special"] else types.USER_DEFINED for token in added}
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds.get(id, types.NORMAL) for id in range(len(vocabulary))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(vocabulary[config["bos_token"]])
    writer.add_eos_token_id(vocabulary[config["eos_token"]])
    writer.add_add_bos_token(False)


def _as_llama(tensors: Tensors, config: Json) -> Tensors:
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in tensors:
        if name.startswith(_VISION):
            continue
        name = name.replace("model.text_model.", "model.").replace("shared_mlp.output_linear", "mlp.down_proj")
        if count := heads.get(name.split(".")[-2]):  # llama.cpp wants rotary pairs side by side, not in halves
            yield name, weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        elif "shared_mlp.input_linear" in name:  # Granite stacks these two
            for part, half in zip(("mlp.gate_proj", "mlp.up_proj"), np.split(weights, 2), strict=True):
                yield name.replace("shared_mlp.input_linear", part), half
        else:
            yield name, weights


def _tensors(folder: Path) -> Tensors:
    """A model's bfloat16 tensors, as float32."""
    data = np.memmap(folder / "model.safetensors", mode="r")
    (header_size,) = struct.unpack("<Q", data[:8].tobytes())
    header = json.loads(data[8 : 8 + header_size].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 is converted")
        start, end = (8 + header_size + offset for offset in entry["data_offsets"])
        yield name, (np.asarray(data[start:end]).view("<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def _read(file: Path) -> Json:
    return json.loads(file.read_bytes())


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
