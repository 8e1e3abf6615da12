"""What taking turns costs: an engine's tokens per second with four streams on each of four LoRA
adapters, against four streams on one. The adapters are random, and speculation is off."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf
import numpy as np

from benchmarks.command import run_main
from caravan.cluster.costs import warm_up
from caravan.cluster.engine.engine import Engine
from caravan.cluster.messages import AdapterSet, Sequence, adapter_set
from caravan.cluster.specs import AdapterSpec, EngineSpec
from caravan.errors import UserError
from caravan.llama.backend import LlamaBackend
from caravan.llama.gguf_file import read_gguf
from caravan.llama.host import physical_cpus
from caravan.store.resolve import resolve_model

_ADAPTERS, _STREAMS_EACH = 4, 4
_STREAM_PROMPT_TOKENS = 16


def _now_ms() -> float:
    return 1000 * time.perf_counter()


def _write_random_adapter(path: Path, model: Path, rank: int, seed: int) -> None:
    """For every matrix of every layer, in F32, as a converted PEFT adapter has them."""
    base, random = read_gguf(model), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, base.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name, tensor in base.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            inputs, outputs = tensor.shape
            for half, shape in (("lora_a", (rank, inputs)), ("lora_b", (outputs, rank))):
                writer.add_tensor(f"{name}.{half}", 0.02 * random.standard_normal(shape, "f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tokens_per_s(engine: Engine, sets: list[AdapterSet], tokens: int, seed: int) -> float:
    """From the arrival of all streams to the end of the last, prompts included."""
    random = np.random.default_rng(seed)
    made, started_ms = engine.totals.generated_tokens, _now_ms()
    for number, adapters in enumerate(sets * _STREAMS_EACH):
        prompt = random.integers(100, 10_000, _STREAM_PROMPT_TOKENS).tolist()
        engine.add(Sequence(str(number), prompt, tokens, ignore_eos=True, adapters=adapters))
    while engine.busy:
        engine.step()
    if (made := engine.totals.generated_tokens - made) != len(sets) * _STREAMS_EACH * tokens:
        raise UserError("some streams failed")
    return 1000 * made / (_now_ms() - started_ms)


def _open_engine(options: argparse.Namespace) -> Engine:
    model = resolve_model(options.model)
    with tempfile.TemporaryDirectory() as folder:
        adapters = tuple(AdapterSpec(str(n), f"{folder}/{n}.gguf") for n in range(_ADAPTERS))
        for seed, adapter in enumerate(adapters):
            _write_random_adapter(Path(adapter.path), model, options.rank, seed)
        spec = EngineSpec(
            id="", router="", model="", path=str(model), threads=options.threads, adapters=adapters
        )
        backend = LlamaBackend(spec)
    engine = Engine(backend, lambda events: None, _now_ms, speculation="off")
    warm_up(backend, engine.costs, _now_ms)
    return engine


def _compare_rates(options: argparse.Namespace) -> None:
    engine, ratios = _open_engine(options), []
    sets = [adapter_set([(fingerprint, 1.0)]) for fingerprint in engine.limits.adapters]
    for repeat in range(options.repeats):
        # One adapter runs before and after the four, so that a drift in speed cancels.
        before = _tokens_per_s(engine, sets[:1], options.tokens, 3 * repeat)
        switches = engine.slices.switches
        mixed = _tokens_per_s(engine, sets, options.tokens, 3 * repeat + 1)
        switches = engine.slices.switches - switches
        after = _tokens_per_s(engine, sets[:1], options.tokens, 3 * repeat + 2)
        ratios.append(mixed / ((before + after) / 2))
        print(
            f"#{repeat + 1}: one adapter {before:.0f} and {after:.0f} tokens/s, four {mixed:.0f}, "
            f"with {switches} switches of {engine.costs.switch_ms:.1f} ms",
            flush=True,
        )
    print(f"four adapters / one: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    add("--rank", type=int, default=16)
    add("--tokens", type=int, default=64, help="of each reply")
    add("--threads", type=int, default=physical_cpus())
    add("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.rank, options.tokens, options.threads, options.repeats) <= 0:
        parser.error("--rank, --tokens, --threads and --repeats must be above zero")
    _compare_rates(options)


if __name__ == "__main__":
    run_main(main)
