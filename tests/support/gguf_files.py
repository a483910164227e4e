"""Small GGUF files, written by llama.cpp's own package."""

import gguf
import numpy

TOKENS = {"a": "NORMAL", "<s>": "CONTROL", "<|im_end|>": "CONTROL", "<extra_id_7>": "CONTROL"}


def write_gguf(path, template):
    """The weights are the file's last 4,096 bytes."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([*TOKENS])
    writer.add_token_types([gguf.TokenType[kind] for kind in TOKENS.values()])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)
    writer.add_tensor("weights", numpy.zeros(1024, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
