"""The whole path on real Ray and real llama.cpp: ingress, router, two targets and a draft pool."""

import asyncio

import openai
import pytest

from caravan import Context, Model
from tests.support.agreement import assert_greedy
from tests.support.server import serve, wait_until

TOPICS = "rain bread chess bees ships glass maps salt owls clocks tea wool jazz coal ice kites"


@pytest.fixture(scope="module")
def server(medium_model, small_model):
    # A fixed gamma, because `auto` rightly declines to draft when the batch is full.
    flags = "--replicas 2 --threads 1 --kv-cells 2048 --speculation 2 --name chat"
    with serve(medium_model, "--draft", small_model, *flags.split()) as running:
        wait_until(lambda: len(running.replicas()) == 3)
        yield running


@pytest.fixture(scope="module")
def context(medium_model):
    with Model(medium_model) as model, Context(model, n_threads=1, n_ctx=512) as context:
        yield context


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(question, system="Be brief."):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def prompt_of(messages, context):
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    return context.model.tokenize(f"{turns}<|im_start|>assistant\n", parse_special=True)


def total(server, field, role="target"):
    return sum(replica[field] for replica in server.replicas(role))


def test_sixteen_streams_from_two_targets_agree_with_generate(server, context):
    chats = [chat(f"Tell me about {topic}.") for topic in TOPICS.split()]

    async def stream(client, messages):
        chunks = await client.chat.completions.create(
            model="chat",
            messages=messages,
            max_tokens=14,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        *pieces, last = [chunk async for chunk in chunks]
        return "".join(piece.choices[0].delta.content or "" for piece in pieces), last.usage

    async def everyone():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            return await asyncio.gather(*(stream(client, messages) for messages in chats))

    replies = asyncio.run(everyone())
    prompts = [prompt_of(messages, context) for messages in chats]
    same = [
        assert_greedy(context, prompt, text, 14)
        for prompt, (text, _) in zip(prompts, replies, strict=True)
    ]
    assert sum(same) >= 8
    assert [usage.prompt_tokens for _, usage in replies] == list(map(len, prompts))

    wait_until(lambda: total(server, "served") == 16 and total(server, "kv_used_cells") == 0)
    assert all(target["served"] > 0 for target in server.replicas("target"))
    accepted = sum(u.completion_tokens_details.accepted_prediction_tokens for _, u in replies)
    assert accepted == total(server, "accepted_prediction_tokens") > 16
    wait_until(lambda: total(server, "generated_tokens", "draft") > 16)


def test_the_cluster_describes_itself(server, client):
    assert [model.id for model in client.models.list()] == ["chat"]
    replicas = server.replicas()
    assert [replica["role"] for replica in replicas] == ["target", "target", "draft"]
    assert {replica["pid"] for replica in replicas} <= {p.pid for p in server.processes()}
    for target in replicas[:2]:
        assert (target["model"], target["device"], target["kv_total_cells"]) == (
            "chat",
            "cpu",
            2048,
        )


def test_a_conversation_returns_to_its_cache(client):
    messages = chat("Name a colour.", system="You answer questions for children. " * 12)
    first = client.chat.completions.create(model="chat", messages=messages, max_tokens=4)
    messages += [first.choices[0].message.to_dict(), {"role": "user", "content": "Another?"}]

    def cached(**extra):
        reply = client.chat.completions.create(
            model="chat", messages=messages, max_tokens=1, extra_body=extra
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached() >= first.usage.prompt_tokens
    assert cached(cache_salt="another tenant") == 0


def test_choices_differ_and_a_seed_repeats_them(client):
    def texts():
        reply = client.completions.create(model="chat", prompt="Once", n=4, seed=5, max_tokens=3)
        return [choice.text for choice in reply.choices]

    first, second = texts(), texts()
    assert len(set(first)) > 1
    assert sum(a == b for a, b in zip(first, second, strict=True)) >= 3  # near ties aside


def test_a_client_that_leaves_frees_its_cells(server, client):
    with client.completions.create(
        model="chat", prompt="Once", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        wait_until(lambda: total(server, "running") == 1)
        generated = total(server, "generated_tokens")
    wait_until(lambda: total(server, "running") == total(server, "kv_used_cells") == 0)
    assert total(server, "generated_tokens") < generated + 500
