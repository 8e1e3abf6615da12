"""Anthropic's routes."""

from caravan.server.dialects.anthropic import request
from caravan.server.dialects.anthropic.reply import MessagesFormatter
from caravan.server.dialects.endpoint import EXAMPLE_CHAT, AnyEndpoint, JobEndpoint, LocalEndpoint

ANTHROPIC_ENDPOINTS: list[AnyEndpoint] = [
    JobEndpoint(
        "/v1/messages",
        "Anthropic messages",
        {**EXAMPLE_CHAT, "max_tokens": 64},
        request.MessagesBody,
        request.plan,
        MessagesFormatter,
        find_files=request.read_messages,
    ),
    LocalEndpoint(
        "/v1/messages/count_tokens",
        "Count the tokens of an Anthropic prompt",
        EXAMPLE_CHAT,
        request.CountTokensBody,
        request.count_tokens,
        "generate",
        find_files=request.read_messages,
    ),
]
