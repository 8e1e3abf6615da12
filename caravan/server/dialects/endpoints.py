"""Every route that takes a body. The application and its OpenAPI spec are both made from this."""

from typing import Any

from caravan.server.dialects.anthropic import request as messages
from caravan.server.dialects.anthropic.reply import MessagesReply
from caravan.server.dialects.llama_server import completion as llama_server
from caravan.server.dialects.llama_server import tokenize as tokens
from caravan.server.dialects.openai import chat_completions, completions, vectors
from caravan.server.dialects.openai.responses import request as responses
from caravan.server.dialects.openai.responses.reply import ResponsesReply
from caravan.server.service import Endpoint, generating

_QUESTION = "What is a caravan?"
_CHAT = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 64}

ENDPOINTS: list[Endpoint[Any]] = [
    generating(
        "/v1/chat/completions",
        "OpenAI chat completions",
        chat_completions.ChatBody,
        chat_completions.plan,
        chat_completions.ChatReply,
        _CHAT,
    ),
    generating(
        "/v1/completions",
        "OpenAI text completions",
        completions.CompletionBody,
        completions.plan,
        completions.CompletionReply,
        {"prompt": "A caravan is", "max_tokens": 64},
    ),
    generating(
        "/v1/responses",
        "OpenAI responses, without stored state",
        responses.ResponsesBody,
        responses.plan,
        ResponsesReply,
        {"input": _QUESTION, "max_output_tokens": 64},
    ),
    generating(
        "/v1/messages",
        "Anthropic messages",
        messages.MessagesBody,
        messages.plan,
        MessagesReply,
        _CHAT,
    ),
    Endpoint(
        "/v1/messages/count_tokens",
        "Count the tokens of an Anthropic prompt",
        messages.CountTokensBody,
        messages.count_tokens,
        "generate",
        {"messages": _CHAT["messages"]},
        needs_replica=False,
    ),
    *(
        generating(
            path,
            "llama-server's text completion",
            llama_server.LlamaCompletionBody,
            llama_server.plan_completion,
            llama_server.LlamaReply,
            {"prompt": "A caravan is", "n_predict": 64},
        )
        for path in ("/completion", "/completions")
    ),
    generating(
        "/infill",
        "llama-server's fill-in-the-middle",
        llama_server.InfillBody,
        llama_server.plan_infill,
        llama_server.LlamaReply,
        {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 64},
    ),
    Endpoint(
        "/v1/embeddings",
        "OpenAI embeddings",
        vectors.EmbeddingsBody,
        vectors.embed,
        "embed",
        {"input": _QUESTION},
    ),
    Endpoint(
        "/v1/rerank",
        "Order documents by their relevance to a query",
        vectors.RerankBody,
        vectors.rerank,
        "rerank",
        {"query": _QUESTION, "documents": ["A kind of fish", "A group of travellers"]},
    ),
    Endpoint(
        "/tokenize",
        "Text to token ids",
        tokens.TokenizeBody,
        tokens.tokenize,
        None,
        {"content": _QUESTION},
        needs_replica=False,
    ),
    Endpoint(
        "/detokenize",
        "Token ids to text",
        tokens.DetokenizeBody,
        tokens.detokenize,
        None,
        {"tokens": [100, 200]},
        needs_replica=False,
    ),
]
