import pytest

from caravan.cli.bench.workloads import PRESSURE_CACHE_CELLS, WORKLOADS, build_workload
from caravan.llama.model import Model

CHAT_ML = (
    "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_seed_fixes_the_prompts_and_another_shares_no_prefix(name):
    assert build_workload(name, seed=1) == build_workload(name, seed=1)
    first, second = (
        {c.system[:6] for c in build_workload(name, seed=seed).conversations} for seed in (1, 2)
    )
    assert not first & second


@pytest.mark.parametrize("name", WORKLOADS)
def test_scale_adds_conversations_and_repeats_none(name):
    tiny, usual, large = (build_workload(name, scale=s).conversations for s in (0.001, 1, 5))
    assert (len(tiny), len(large)) == (1, 5 * len(usual))
    assert len({(c.system, c.questions) for c in large}) == len(large)


def test_streams_share_neither_a_prefix_nor_a_question():
    conversations = build_workload("streams", scale=10).conversations
    assert len({c.system[:6] for c in conversations}) == 160
    assert len({c.questions for c in conversations}) == 160


def test_workloads_have_the_sizes_that_they_claim(small_model):
    with Model(small_model, vocab_only=True) as model:

        def count(*texts):
            return sum(len(model.vocabulary.tokenize(text, parse_special=True)) for text in texts)

        systems = {c.system for c in build_workload("shared").conversations}
        assert [count(system) for system in systems] == pytest.approx([600] * 3, rel=0.1)
        long = [i.conversation for i in build_workload("stall").interruptions]
        assert [count(c.system, *c.questions) for c in long] == pytest.approx([600] * 3, rel=0.1)
        (chat,) = build_workload("long").conversations
        assert count(chat.system, chat.questions[0]) == pytest.approx(4000, rel=0.05)
        pressure = build_workload("pressure")
        assert pressure.clients == len(pressure.conversations)
        tokens = sum(
            count(CHAT_ML.format(c.system, *c.questions)) + c.max_tokens
            for c in pressure.conversations
        )
        assert tokens >= 4 * PRESSURE_CACHE_CELLS
