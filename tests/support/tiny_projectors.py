"""Tiny text models and their mmproj files, with random weights, and libmtmd's own way to run them.

| Kind | Text model | A file's chunks |
|---|---|---|
| mrope | Qwen3-VL, with rows twice its width | one, of a cell for each 8 x 8 pixels: 4 to 256 |
| mrope-hybrid | Qwen3.5, which is recurrent | the same |
| gemma3 | Gemma 3, with a window of 32 | one of 16 cells, not causal |
| audio | Llama | one of 50 cells for each 30 s, with no text around it |
"""

import ctypes
import os
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from caravan.cluster.specs import EncoderSpec
from caravan.llama.context import Context
from caravan.llama.library import explain, lib, mtmd_library
from caravan.llama.model import Model
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_weights import WIDTH, Weights

PAIR_KINDS = ("mrope", "mrope-hybrid", "gemma3", "audio")
_INNER, _PATCH, _SIDE = 32, 4, 32
_MELS, _AUDIO_POSITIONS, _STACKED = 16, 1500, 30


class Pair(NamedTuple):
    model: Path
    projector: Path

    def spec(self, **fields):
        names = {"id": "encoder", "router": "router", "model": "tiny", "threads": 1}
        paths = {"path": str(self.model), "projector_path": str(self.projector)}
        return EncoderSpec(**names | paths | fields)


def write_tiny_pair(folder, kind, *, seed=0):
    """Writes tiny-KIND.gguf and mmproj-tiny-KIND.gguf. The model has the tiny models' template."""
    model = write_tiny_model(Path(folder) / f"tiny-{kind}.gguf", _PAIRS[kind][0], seed=seed)
    return Pair(
        model, write_tiny_projector(model.with_name(f"mmproj-{model.name}"), kind, seed=seed)
    )


def write_tiny_projector(path, kind, *, seed=0, width=WIDTH, projector_type=None):
    _, usual_type, add_encoder = _PAIRS[kind]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    weights = Weights(writer, seed, _INNER // 2)
    section = "audio" if kind == "audio" else "vision"
    sizes = {
        "embedding_length": _INNER,
        "feed_forward_length": 2 * _INNER,
        "block_count": 1,
        "projection_dim": width,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
    }
    writer.add_clip_projector_type(projector_type or usual_type)
    weights.settings({f"has_{section}_encoder": True, "use_gelu": True})
    weights.settings({f"{section}.{key}": value for key, value in sizes.items()})
    add_encoder(weights, width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def reference_logits(pair, *parts, **context_options):
    """The logits after a prompt, by libmtmd's own decoder of files and its own decode loop.

    A part is text or a file's bytes, and the last must be text. No BOS is added.
    """
    mtmd = mtmd_library()
    with Model(pair.model) as model, ExitStack() as stack:
        context = Context(model, **{"n_ctx": 2048, "n_threads": 1} | context_options)
        projector, chunks = stack.enter_context(reference_chunks(model, pair.projector, parts))
        pointer, end = context._hold().pointer, ctypes.byref(lib.llama_pos())
        with context._kernels:
            arguments = (projector, pointer, chunks, 0, 0, context.n_batch, True, end)
            assert mtmd.mtmd_helper_eval_chunks(*arguments) == 0
        return np.array(lib.llama_get_logits_ith(pointer, -1)[: model.vocabulary.size], np.float32)


@contextmanager
def reference_chunks(model, projector_path, parts):
    """A libmtmd context, and its chunks for a prompt, as llama-server asks for them."""
    mtmd = mtmd_library()
    params = mtmd.mtmd_context_params_default()
    params.use_gpu, params.warmup, params.n_threads = False, False, 1
    with ExitStack() as stack:
        path = os.fsencode(projector_path)
        projector = mtmd.mtmd_init_from_file(path, model._hold().pointer, params)
        assert projector, explain("libmtmd refused the projector")
        stack.callback(mtmd.mtmd_free, projector)
        bitmaps = []
        for data in (part for part in parts if isinstance(part, bytes)):
            buffer = (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
            arguments = (projector, buffer, len(data), False, mtmd.mtmd_helper_init_opt_default())
            bitmaps.append(mtmd.mtmd_helper_bitmap_init_from_buf(*arguments))
            assert bitmaps[-1], explain("libmtmd could not read a file")
            stack.callback(mtmd.mtmd_bitmap_free, bitmaps[-1])
        marker = mtmd.mtmd_default_marker()
        prompt = b"".join(marker if isinstance(part, bytes) else part.encode() for part in parts)
        text = ctypes.byref(mtmd.mtmd_input_text(prompt, len(prompt), False, True))
        chunks = mtmd.mtmd_input_chunks_init()
        stack.callback(mtmd.mtmd_input_chunks_free, chunks)
        array = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
        assert mtmd.mtmd_tokenize(projector, chunks, text, array, len(bitmaps)) == 0
        yield projector, chunks


def _add_biased(weights, name, outputs, inputs, gain=1.0):
    weights.linear(name, outputs, inputs, gain)
    weights.random(f"{name}.bias", outputs, scale=0.1)


def _add_block(weights, block, fused=False):
    for name in ("ln1", "ln2"):
        weights.norm(f"{block}.{name}", _INNER, bias=True)
    if fused:
        _add_biased(weights, f"{block}.attn_qkv", 3 * _INNER, _INNER)
    else:
        _add_biased(weights, f"{block}.attn_q", _INNER, _INNER)
        weights.linear(f"{block}.attn_k", _INNER, _INNER)
        _add_biased(weights, f"{block}.attn_v", _INNER, _INNER)
    _add_biased(weights, f"{block}.attn_out", _INNER, _INNER)
    _add_biased(weights, f"{block}.ffn_up", 2 * _INNER, _INNER)
    _add_biased(weights, f"{block}.ffn_down", _INNER, 2 * _INNER)


def _add_patches(weights, *names):
    settings = {"image_size": _SIDE, "patch_size": _PATCH}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    weights.settings({f"vision.{key}": value for key, value in settings.items()})
    for name in names:
        weights.random(f"v.patch_embd.{name}", _INNER, 3, _PATCH, _PATCH, scale=0.25)
    weights.random("v.patch_embd.bias", _INNER, scale=0.1)
    weights.random("v.position_embd.weight", (_SIDE // _PATCH) ** 2, _INNER, scale=0.5)
    weights.norm("v.post_ln", _INNER, bias=True)


def _add_qwen3vl(weights, width, deepstack):
    cell_pixels, merged = (2 * _PATCH) ** 2, 4 * _INNER
    weights.settings({"vision.image_min_pixels": 4 * cell_pixels})
    weights.settings({"vision.image_max_pixels": 256 * cell_pixels})
    _add_patches(weights, "weight", "weight.1")
    _add_block(weights, "v.blk.0", fused=True)
    _add_biased(weights, "mm.0", merged, merged)
    _add_biased(weights, "mm.2", width, merged, gain=2)
    if deepstack:
        weights.norm("v.deepstack.0.norm", merged, bias=True)
        _add_biased(weights, "v.deepstack.0.fc1", merged, merged)
        _add_biased(weights, "v.deepstack.0.fc2", width, merged, gain=2)


def _add_gemma3(weights, width):
    weights.settings({"vision.projector.scale_factor": 2})
    _add_patches(weights, "weight")
    _add_block(weights, "v.blk.0")
    weights.norm("mm.soft_emb_norm", _INNER)
    weights.random("mm.input_projection.weight", _INNER, width, scale=1 / np.sqrt(_INNER))


def _add_idefics3(weights, width):
    weights.settings({"vision.projector.scale_factor": 2, "vision.preproc_image_size": 2 * _SIDE})
    _add_patches(weights, "weight")
    _add_block(weights, "v.blk.0")
    weights.linear("mm.model.fc", width, 4 * _INNER)


def _add_ultravox(weights, width):
    weights.settings({"audio.num_mel_bins": _MELS, "audio.projector.stack_factor": _STACKED})
    for number, inputs in ((1, _MELS), (2, _INNER)):
        kernel = weights.rng.normal(0, 2 / np.sqrt(3 * inputs), (_INNER, inputs, 3))
        weights.writer.add_tensor(f"a.conv1d.{number}.weight", kernel.astype(np.float16))
        weights.random(f"a.conv1d.{number}.bias", _INNER, 1, scale=0.1)
    weights.random("a.position_embd.weight", _AUDIO_POSITIONS, _INNER, scale=0.5)
    _add_block(weights, "a.blk.0")
    weights.norm("mm.a.norm_pre", _STACKED * _INNER)
    weights.linear("mm.a.mlp.1", 2 * _INNER, _STACKED * _INNER)
    weights.norm("mm.a.norm_mid", _INNER)
    weights.linear("mm.a.mlp.2", width, _INNER)


# Each kind's tiny model, its projector's type, and what writes that.
_PAIRS = {
    "mrope": ("qwen3vl", "qwen3vl_merger", partial(_add_qwen3vl, deepstack=True)),
    "mrope-hybrid": ("qwen35", "qwen3vl_merger", partial(_add_qwen3vl, deepstack=False)),
    "gemma3": ("window", "gemma3", _add_gemma3),
    "audio": ("attention", "ultravox", _add_ultravox),
    "tiles": ("attention", "idefics3", _add_idefics3),  # refused: no tiny model has its tokens
}
