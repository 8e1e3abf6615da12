"""The whole path on real Ray and real llama.cpp: ingress, router, two targets and a draft pool."""

import asyncio

import openai
import psutil
import pytest

from caravan import Context, Model, Sampler
from tests.support.metrics import Scrape
from tests.support.server import serve, wait_until

TOPICS = "rain bread chess bees ships glass maps salt owls clocks tea wool jazz coal ice kites"


@pytest.fixture(scope="module")
def server(medium_model, small_model, exact_kernels):
    # A fixed gamma, because `auto` rightly declines to draft when the batch is full.
    flags = "--replicas 2 --threads 1 --kv-cells 2048 --speculation 2 --name chat"
    flags += f" --kernels {exact_kernels}"
    with serve(medium_model, "--draft", small_model, *flags.split()) as running:
        wait_until(lambda: len(running.replicas()) == 3)
        yield running


@pytest.fixture(scope="module")
def context(medium_model, kernels):
    with Model(medium_model, kernels="caravan") as model:
        yield Context(model, n_threads=1, n_ctx=512)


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
    alone = [context.generate(Sampler.greedy(), prompt, 14) for prompt in prompts]
    assert [text for text, _ in replies] == alone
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


def test_each_replica_says_which_kernels_it_runs(server, kernels):
    best = next(iter(kernels.instruction_sets))
    assert [replica["kernels"] for replica in server.replicas()] == [best] * 3
    assert all(replica["kernels_reason"] for replica in server.replicas())
    assert Scrape(server.get("/metrics"))("replica_kernels_info", kernels=best) == 3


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


def test_choices_differ_and_a_seed_repeats_them(client, kernels):
    def texts():
        reply = client.completions.create(model="chat", prompt="Once", n=4, seed=5, max_tokens=3)
        return [choice.text for choice in reply.choices]

    first, second = texts(), texts()
    assert len(set(first)) > 1
    assert first == second


def test_a_client_that_leaves_frees_its_cells(server, client):
    with client.completions.create(
        model="chat", prompt="Once", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        wait_until(lambda: total(server, "running") == 1)
        generated = total(server, "generated_tokens")
    wait_until(lambda: total(server, "running") == total(server, "kv_used_cells") == 0)
    assert total(server, "generated_tokens") < generated + 500


def test_a_sampled_text_is_the_same_after_a_failover(server, client, kernels):
    """It comes last, because it leaves a target starting."""
    request = {"model": "chat", "prompt": "The harbour at night", "seed": 3, "max_tokens": 120}
    request["extra_body"] = {"ignore_eos": True}
    pieces = []
    with client.completions.with_streaming_response.create(**request, stream=True) as response:
        targets = {target["id"]: target["pid"] for target in server.replicas("target")}
        for chunk in response.parse():
            pieces.append(chunk.choices[0].text)
            if len(pieces) == 5:
                psutil.Process(targets[response.headers["x-caravan-replica"]]).kill()
    assert "".join(pieces) == client.completions.create(**request).choices[0].text
    wait_until(lambda: Scrape(server.get("/metrics"))("failovers_total", cause="lost") == 1)
