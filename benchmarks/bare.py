"""A workload with no server: the clients' prompts in one decode, then a greedy decode loop."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.peers import Budget
from caravan import Context, LlamaBatch, Model
from caravan.chat.model import ChatModel
from caravan.chat.request import ChatRequest
from caravan.cli.bench.client import TimedReply
from caravan.cli.bench.workloads import Conversation, Workload


def first_prompt(chat: ChatModel, conversation: Conversation) -> list[int]:
    turns = ("system", conversation.system), ("user", conversation.questions[0])
    messages = [{"role": role, "content": content} for role, content in turns]
    return chat.prepare(ChatRequest(messages=messages)).prompt


@dataclass(frozen=True)
class BareLoop:
    def commands(self, budget: Budget) -> list[list[str]]:
        return []

    def play(self, workload: Workload, budget: Budget) -> list[TimedReply]:
        conversations, clients = workload.conversations, workload.clients
        sizes = {"n_ctx": budget.kv_cells, "n_seq_max": clients, "kv_unified": True}
        with (
            Model(budget.model) as model,
            Context(model, n_threads=budget.threads, **sizes) as context,
        ):
            context.decode([0] * 4)  # pages the weights in
            waves = (conversations[n : n + clients] for n in range(0, len(conversations), clients))
            return [reply for wave in waves for reply in _play_together(model, context, wave)]


def _play_together(
    model: Model, context: Context, conversations: Sequence[Conversation]
) -> list[TimedReply]:
    chat = ChatModel(model.vocabulary, model.chat_template())
    prompts = [first_prompt(chat, conversation) for conversation in conversations]
    context.clear()
    batch = LlamaBatch(context.n_batch)
    for seq_id, prompt in enumerate(prompts):
        batch.add_sequence(prompt, seq_id)
    replies = [TimedReply(time.perf_counter(), prompt_tokens=len(p)) for p in prompts]
    running = list(range(len(prompts)))
    while running:
        tokens = context.decode_batch(batch).argmax(axis=1).tolist()
        batch.clear()
        for seq_id, token in zip(running.copy(), tokens, strict=True):
            reply = replies[seq_id]
            reply.ended_s = time.perf_counter()
            reply.arrivals_s.append(reply.ended_s)
            position = reply.prompt_tokens + reply.completion_tokens
            reply.completion_tokens += 1
            full = reply.completion_tokens == conversations[seq_id].max_tokens
            if full or token in model.vocabulary.end_tokens:
                running.remove(seq_id)
            else:
                batch.add(token, position, [seq_id], True)
    return replies
