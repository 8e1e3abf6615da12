"""On Caravan's kernels, a token's logits are the same to the bit however they are computed."""

import numpy as np
import pytest

from caravan import Context, LlamaBatch, Model
from caravan.llama.quantize import quantize

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(scope="module")
def open_model(tiny_path, small_model, tmp_path_factory):
    def open_(kind, **options):
        path = small_model if kind == "real" else tiny_path(kind.partition(":")[0])
        if quant := kind.partition(":")[2]:
            source, path = path, tmp_path_factory.mktemp("quantised") / "model.gguf"
            quantize(source, path, quant)
        return Model(path, kernels="caravan", **options)

    return open_


def random_tokens(random, count):
    return random.integers(3, 280, count).tolist()


def logits_alone(model, tokens, **options):
    batch = LlamaBatch(len(tokens))
    batch.add_sequence(tokens, 0, logits_all=True)
    return Context(model, n_ctx=1024, n_threads=1, **options).decode_batch(batch).copy()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("real", {}),
        ("attention", {}),
        ("attention:Q4_0", {"type_k": "q8_0", "type_v": "q8_0"}),
        ("attention:Q5_0", {"kv_unified": False}),
        ("experts:Q4_0", {}),
        ("window:Q8_0", {}),
    ],
)
def test_logits_do_not_depend_on_other_traffic(open_model, kind, options):
    """Sequences share prefixes, take guesses back and move, so their cells end up in disorder."""
    model, random = open_model(kind), np.random.default_rng(0)
    length, prefix = (100, 40) if kind == "real" else (560, 300)
    shared = random_tokens(random, prefix)
    texts = [shared + random_tokens(random, length - prefix) for _ in range(3)]
    expected = [logits_alone(model, text, **options) for text in texts]

    context = Context(model, n_ctx=4096, n_seq_max=4, n_ubatch=48, n_threads=2, **options)
    batch, held = LlamaBatch(512), [0, 0, 0]
    batch.add_sequence(random_tokens(random, 37), 3)  # its cells are reused once it has gone
    context.decode_batch(batch)
    while min(held) < length:
        if held[0] >= prefix and not held[1]:
            held[1:] = prefix, prefix - 7
            for seq_id in (1, 2):
                context.share(0, seq_id, held[seq_id])
            context.truncate(3, 0)
        running = [n for n in range(3) if held[n] < length and (held[n] or not n)]
        equal_size = int(random.integers(1, 4)) if random.random() < 0.5 else None
        batch.clear()
        kept = {}
        for seq_id in running:
            size = min(equal_size or int(random.integers(1, 30)), length - held[seq_id])
            kept[seq_id] = size, int(random.integers(1, size + 1))
            right = texts[seq_id][held[seq_id] :][: kept[seq_id][1]]
            batch.extend(
                right + random_tokens(random, size - len(right)), held[seq_id], seq_id, size
            )
        rows = context.decode_batch(batch)
        for seq_id, (size, right) in kept.items():
            start, held[seq_id] = held[seq_id], held[seq_id] + right
            np.testing.assert_array_equal(rows[:right], expected[seq_id][start : held[seq_id]])
            rows = rows[size:]
            context.truncate(seq_id, held[seq_id])
        if random.random() < 0.1:
            context.restore(running[0], context.save(running[0]))


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_a_sliding_window_and_a_hybrid_reuse_cells_exactly(open_model, kind):
    model, random = open_model(kind), np.random.default_rng(1)
    texts = [random_tokens(random, 600) for _ in range(2)]
    expected = [logits_alone(model, text) for text in texts]
    context = Context(model, n_ctx=2048, n_seq_max=2, n_ubatch=16, n_threads=1, swa_full=False)
    batch = LlamaBatch(32)
    for start in range(0, 600, 6):
        batch.clear()
        for seq_id, text in enumerate(texts):
            batch.extend(text[start : start + 6], start, seq_id, 1)
        np.testing.assert_array_equal(
            context.decode_batch(batch), [rows[start + 5] for rows in expected]
        )
        if start == 300:  # the second sequence's next cells then come before its old ones
            state = context.save(0)
            context.restore(0, state)


@pytest.mark.parametrize("kind", ["real", "experts:Q4_0"])
@pytest.mark.parametrize("load_mode", ["mmap", "none"])
def test_mapped_weights_give_what_packed_ones_do(open_model, kind, load_mode):
    tokens = random_tokens(np.random.default_rng(2), 20)
    expected = logits_alone(open_model(kind), tokens)
    context = Context(open_model(kind, load_mode=load_mode), n_threads=1)
    np.testing.assert_array_equal(context.decode(tokens[:-1]), expected[-2])
    np.testing.assert_array_equal(context.decode(tokens[-1:]), expected[-1])


def test_an_embedding_does_not_depend_on_its_batch(embedding_model):
    random = np.random.default_rng(3)
    inputs = [random.integers(1000, 9000, count).tolist() for count in (3, 70, 1, 300, 17)]
    with Model(embedding_model, kernels="caravan") as model:
        options = {"n_ctx": 512, "n_seq_max": 5, "embeddings": True, "n_threads": 1}
        context = Context(model, pooling_type="cls", **options)  # a mean is llama.cpp's own sum
        together = context.embed(inputs)
        np.testing.assert_array_equal(together, [context.embed([each])[0] for each in inputs])
