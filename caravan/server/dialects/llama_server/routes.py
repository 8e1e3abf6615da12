"""llama-server's own routes."""

from caravan.server.dialects.endpoint import (
    EXAMPLE_CHAT,
    QUESTION,
    AnyEndpoint,
    JobEndpoint,
    LocalEndpoint,
)
from caravan.server.dialects.llama_server import chat, completion, embedding, rerank, tokenize
from caravan.server.dialects.openai import chat_request, embeddings

LLAMA_SERVER_ENDPOINTS: list[AnyEndpoint] = [
    JobEndpoint(
        "/chat/completions",
        "llama-server's chat completions",
        {**EXAMPLE_CHAT, "max_tokens": 64},
        chat_request.ChatBody,
        chat_request.plan,
        chat.LlamaChatFormatter,
        find_files=chat_request.read_messages,
    ),
    LocalEndpoint(
        "/apply-template",
        "The prompt that a chat comes to",
        EXAMPLE_CHAT,
        chat_request.ChatBody,
        chat.apply_template,
        "generate",
        find_files=chat_request.read_messages,
    ),
    *JobEndpoint(
        "/completion",
        "llama-server's text completion",
        {"prompt": "A caravan is", "n_predict": 64},
        completion.LlamaCompletionBody,
        completion.plan_completion,
        completion.LlamaFormatter,
        find_files=completion.read_prompts,
    ).also_at("/completions"),
    JobEndpoint(
        "/infill",
        "llama-server's fill-in-the-middle",
        {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 64},
        completion.InfillBody,
        completion.plan_infill,
        completion.LlamaFormatter,
    ),
    *JobEndpoint(
        "/embedding",
        "llama-server's embeddings",
        {"input": QUESTION},
        embeddings.EmbeddingsBody,
        embeddings.plan,
        embedding.LlamaEmbeddingFormatter,
        "embed",
    ).also_at("/embeddings"),
    *JobEndpoint(
        "/v1/rerank",
        "Order documents by their relevance to a query",
        {"query": QUESTION, "documents": ["A kind of fish", "A group of travellers"]},
        rerank.RerankBody,
        rerank.plan,
        rerank.RerankFormatter,
        "rerank",
    ).also_at("/rerank", "/reranking", "/v1/reranking", "/v2/rerank"),
    LocalEndpoint(
        "/tokenize",
        "Text to token ids",
        {"content": QUESTION},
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
