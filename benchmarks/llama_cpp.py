"""llama.cpp for benchmarks and tests: its programs, and a Llama model in its file format."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import gguf

HOME = Path(__file__).parents[1] / ".venv-llama" / "bin"  # where `make llama` puts it


def program(name: str) -> str | None:
    """The path of `llama-server` or the like, or None if llama.cpp is not installed."""
    return shutil.which(name, path=f"{HOME}{os.pathsep}{os.environ['PATH']}")


def write_gguf(lm: Any, tokenizer: Any, path: Path) -> None:
    """Save a `LlamaForCausalLM` with a byte-level BPE tokenizer and plain RoPE, in float32."""
    config, writer = lm.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids, special = range(config.vocab_size), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in ids]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["a b"])  # it must have one
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in lm.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves together, and llama.cpp its neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).swapaxes(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
