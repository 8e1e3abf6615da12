"""Every route that takes a body. The application and its OpenAPI spec are both made from this."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

from caravan.cluster.specs import Task
from caravan.server.dialects.anthropic import request as messages
from caravan.server.dialects.anthropic.reply import MessagesFormatter
from caravan.server.dialects.body import B
from caravan.server.dialects.llama_server import completion, tokenize
from caravan.server.dialects.openai import chat_completions, completions, vectors
from caravan.server.dialects.openai.responses import request as responses
from caravan.server.dialects.openai.responses.reply import ResponsesFormatter
from caravan.server.errors import Json
from caravan.server.generation.generation import Generation
from caravan.server.generation.job import Job
from caravan.server.generation.writers import Formatter
from caravan.server.models import ServedModel


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    path: str
    summary: str
    example: Json
    body: type[B]


@dataclass(frozen=True)
class JobEndpoint(Endpoint[B]):
    """Needs a target. `plan` takes the model's context length, and may block."""

    plan: Callable[[B, ServedModel, int], Job]
    formatter: Callable[[Generation, B], Formatter]
    task: Task = "generate"


@dataclass(frozen=True)
class LocalEndpoint(Endpoint[B]):
    """The ingress answers it alone."""

    answer: Callable[[B, ServedModel], Json]
    task: Task | None = None  # None takes any model


_QUESTION = "What is a caravan?"
_MESSAGES = {"messages": [{"role": "user", "content": _QUESTION}]}
_COMPLETION = JobEndpoint(
    "/completion",
    "llama-server's text completion",
    {"prompt": "A caravan is", "n_predict": 64},
    completion.LlamaCompletionBody,
    completion.plan_completion,
    completion.LlamaFormatter,
)
ENDPOINTS: list[JobEndpoint[Any] | LocalEndpoint[Any]] = [
    JobEndpoint(
        "/v1/chat/completions",
        "OpenAI chat completions",
        {**_MESSAGES, "max_tokens": 64},
        chat_completions.ChatBody,
        chat_completions.plan,
        chat_completions.ChatFormatter,
    ),
    JobEndpoint(
        "/v1/completions",
        "OpenAI text completions",
        {"prompt": "A caravan is", "max_tokens": 64},
        completions.CompletionBody,
        completions.plan,
        completions.CompletionFormatter,
    ),
    JobEndpoint(
        "/v1/responses",
        "OpenAI responses, without stored state",
        {"input": _QUESTION, "max_output_tokens": 64},
        responses.ResponsesBody,
        responses.plan,
        ResponsesFormatter,
    ),
    JobEndpoint(
        "/v1/messages",
        "Anthropic messages",
        {**_MESSAGES, "max_tokens": 64},
        messages.MessagesBody,
        messages.plan,
        MessagesFormatter,
    ),
    LocalEndpoint(
        "/v1/messages/count_tokens",
        "Count the tokens of an Anthropic prompt",
        _MESSAGES,
        messages.CountTokensBody,
        messages.count_tokens,
        "generate",
    ),
    _COMPLETION,
    replace(_COMPLETION, path="/completions"),
    JobEndpoint(
        "/infill",
        "llama-server's fill-in-the-middle",
        {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 64},
        completion.InfillBody,
        completion.plan_infill,
        completion.LlamaFormatter,
    ),
    JobEndpoint(
        "/v1/embeddings",
        "OpenAI embeddings",
        {"input": _QUESTION},
        vectors.EmbeddingsBody,
        vectors.plan_embeddings,
        vectors.VectorsFormatter,
        "embed",
    ),
    JobEndpoint(
        "/v1/rerank",
        "Order documents by their relevance to a query",
        {"query": _QUESTION, "documents": ["A kind of fish", "A group of travellers"]},
        vectors.RerankBody,
        vectors.plan_rerank,
        vectors.VectorsFormatter,
        "rerank",
    ),
    LocalEndpoint(
        "/tokenize",
        "Text to token ids",
        {"content": _QUESTION},
        tokenize.TokenizeBody,
        tokenize.tokenize,
    ),
    LocalEndpoint(
        "/detokenize",
        "Token ids to text",
        {"tokens": [100, 200]},
        tokenize.DetokenizeBody,
        tokenize.detokenize,
    ),
]
