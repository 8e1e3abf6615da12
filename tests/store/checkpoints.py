"""Tiny checkpoints with random weights, and tiny GGUF files."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGUFWriter
from gguf.vocab import bytes_to_unicode

BYTES = bytes_to_unicode()
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
SPECIAL = ["<begin>", "<stop>", "<halt>"]
DECODER = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "vocab_size": 288,
    "bos_token_id": 257,
    "eos_token_id": 258,
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def tokenizer_json(texts, merges, special, ordinary=(), **model):
    ids = {text: i for i, text in enumerate(texts)}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[text], "content": text, "special": text in special, **plain}
            for text in [*special, *ordinary]
        ],
        "model": {"type": "BPE", "vocab": ids, "merges": merges, **model},
    }


def write_decoder(folder, dtype="BF16", shards=1, **changes):
    """Returns the config and the weights, which every one of the types holds exactly."""
    config = DECODER | changes
    write_json(folder / "config.json", config)
    tokenizer = tokenizer_json([*BYTES.values(), "ab", *SPECIAL], [("a", "b")], SPECIAL)
    write_json(folder / "tokenizer.json", tokenizer | {"pre_tokenizer": BYTE_LEVEL})

    random = np.random.default_rng(0)
    weights = {}
    for name, shape in _shapes(config).items():
        values = random.integers(-64, 65, shape) / 256 + ("norm" in name)
        weights[name] = (np.round(values * 128) / 128).astype(np.float32)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
    else:
        files = {
            name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
            for i, name in enumerate(weights)
        }
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
        for file in set(files.values()):
            part = {name: values for name, values in weights.items() if files[name] == file}
            write_safetensors(folder / file, part, dtype)
    return config, weights


def _shapes(config):
    width, hidden = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    family = config["architectures"][0]
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (q, width),
        "self_attn.k_proj.weight": (kv, width),
        "self_attn.v_proj.weight": (kv, width),
        "self_attn.o_proj.weight": (width, q),
        "mlp.gate_proj.weight": (hidden, width),
        "mlp.up_proj.weight": (hidden, width),
        "mlp.down_proj.weight": (width, hidden),
    }
    if family.startswith("Qwen2") or config.get("attention_bias"):
        layer |= {f"self_attn.{x}_proj.bias": (n,) for x, n in (("q", q), ("k", kv), ("v", kv))}
    if config.get("attention_bias"):
        layer["self_attn.o_proj.bias"] = (width,)
    if family.startswith("Qwen3"):
        layer |= {f"self_attn.{x}_norm.weight": (head,) for x in "qk"}
    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], width),
        "model.norm.weight": (width,),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def write_safetensors(path, weights, dtype):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        if dtype == "BF16":
            raw = values.astype("<f4").view("<u2")[..., 1::2].tobytes()
        else:
            raw = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[dtype]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += raw
    header = json.dumps(table).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def gguf_files(name="m.gguf", shards=1, tokens=("a", "b"), architecture="llama", **metadata):
    """File names and contents of a well-formed GGUF, which differs for each name."""
    with TemporaryDirectory() as folder:
        writer = GGUFWriter(Path(folder, "m.gguf"), architecture, split_max_tensors=shards > 1)
        writer.add_name(name)
        writer.add_context_length(128)
        writer.add_token_list(list(tokens))
        for key, value in metadata.items():
            (writer.add_bool if isinstance(value, bool) else writer.add_uint32)(key, value)
        for index in range(shards):
            writer.add_tensor(f"t{index}", np.arange(1024, dtype=np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        stem = name.removesuffix(".gguf")
        return {stem + path.name[1:]: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def seeing_files(name="m.gguf", width=64):
    """A model that has a width, for a projector to fit."""
    return gguf_files(name, **{"llama.embedding_length": width})


def projector_files(name="mmproj-F16.gguf", width=64):
    """Only its header is a projector's."""
    with TemporaryDirectory() as folder:
        writer = GGUFWriter(path := Path(folder, "p.gguf"), "clip")
        writer.add_name(name)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("idefics3")
        writer.add_vision_projection_dim(width)
        writer.add_tensor("t", np.arange(1024, dtype=np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return {name: path.read_bytes()}


def write_gguf(folder, *args, **kwargs):
    files = gguf_files(*args, **kwargs)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]
