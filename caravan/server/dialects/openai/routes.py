"""OpenAI's routes. llama-server also has most of them without /v1."""

from caravan.server.dialects.endpoint import (
    EXAMPLE_CHAT,
    QUESTION,
    AnyEndpoint,
    JobEndpoint,
    LocalEndpoint,
)
from caravan.server.dialects.openai import chat_completions, chat_request, completions, embeddings
from caravan.server.dialects.openai.responses import request as responses
from caravan.server.dialects.openai.responses.reply import ResponsesFormatter
from caravan.server.dialects.openai.responses.stored import recall

OPENAI_ENDPOINTS: list[AnyEndpoint] = [
    JobEndpoint(
        "/v1/chat/completions",
        "OpenAI chat completions",
        {**EXAMPLE_CHAT, "max_tokens": 64},
        chat_request.ChatBody,
        chat_request.plan,
        chat_completions.ChatFormatter,
        find_files=chat_request.read_messages,
    ),
    *LocalEndpoint(
        "/v1/chat/completions/input_tokens",
        "Count the tokens of a chat's prompt",
        EXAMPLE_CHAT,
        chat_request.ChatBody,
        chat_request.count_tokens,
        "generate",
        find_files=chat_request.read_messages,
    ).also_at("/chat/completions/input_tokens"),
    JobEndpoint(
        "/v1/completions",
        "OpenAI text completions",
        {"prompt": "A caravan is", "max_tokens": 64},
        completions.CompletionBody,
        completions.plan,
        completions.CompletionFormatter,
        find_files=completions.read_prompts,
    ),
    *JobEndpoint(
        "/v1/responses",
        "OpenAI responses",
        {"input": QUESTION, "max_output_tokens": 64},
        responses.ResponsesBody,
        responses.plan,
        ResponsesFormatter,
        prelude=recall,
        find_files=responses.read_messages,
    ).also_at("/responses"),
    *LocalEndpoint(
        "/v1/responses/input_tokens",
        "Count the tokens of a response's input",
        {"input": QUESTION},
        responses.ResponsesBody,
        responses.count_tokens,
        "generate",
        prelude=recall,
        find_files=responses.read_messages,
    ).also_at("/responses/input_tokens"),
    JobEndpoint(
        "/v1/embeddings",
        "OpenAI embeddings",
        {"input": QUESTION},
        embeddings.EmbeddingsBody,
        embeddings.plan,
        embeddings.EmbeddingsFormatter,
        "embed",
    ),
]
