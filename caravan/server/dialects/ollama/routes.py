"""Ollama's routes that run a model. Those that describe or change models are in `http/`."""

from caravan.server.dialects.endpoint import EXAMPLE_CHAT, QUESTION, AnyEndpoint, JobEndpoint
from caravan.server.dialects.ollama import embed, reply, request

OLLAMA_ENDPOINTS: list[AnyEndpoint] = [
    JobEndpoint(
        "/api/chat",
        "Ollama's chat",
        {**EXAMPLE_CHAT, "stream": False, "options": {"num_predict": 64}},
        request.OllamaChatBody,
        request.plan_chat,
        reply.OllamaChatFormatter,
        None,
        find_files=request.read_messages,
        prelude=request.answer_empty,
    ),
    JobEndpoint(
        "/api/generate",
        "Ollama's completion",
        {"prompt": QUESTION, "stream": False, "options": {"num_predict": 64}},
        request.OllamaGenerateBody,
        request.plan_generate,
        reply.OllamaGenerateFormatter,
        None,
        find_files=request.read_prompt,
        prelude=request.answer_empty,
    ),
    JobEndpoint(
        "/api/embed",
        "Ollama's embeddings",
        {"input": QUESTION},
        embed.OllamaEmbedBody,
        embed.plan,
        embed.OllamaEmbedFormatter,
        "embed",
        prelude=embed.answer_empty,
    ),
    JobEndpoint(
        "/api/embeddings",
        "Ollama's older embeddings",
        {"prompt": QUESTION},
        embed.OllamaEmbeddingsBody,
        embed.plan,
        embed.OllamaEmbedFormatter,
        "embed",
        prelude=embed.answer_empty,
    ),
]
