"""Why a test that llama-server gets further in may fail on Caravan."""

from typing import NamedTuple


class Difference(NamedTuple):
    cause: str  # a flag that Caravan lacks, or a row of the table in docs/migrating.md
    test: str  # a part of its name
    evidence: str  # a part of the line that fails, or of its error, so that no other failure hides


DIFFERENCES = [
    Difference("flag: --host with several addresses", "multiple_addresses", "[True, None]"),
    Difference("flag: --seed", "test_server_props", '["seed"] == server.seed'),
    Difference("flag: --seed", "stream_vs_non_stream", "content_stream =="),
    Difference("flag: --seed", "test_completion_unified", "stop_type: eos"),
    Difference("flag: --no-slots", "test_server_slots", "== 501"),
    Difference("flag: --alias with several names", "aliases_and_tags", 'model["aliases"]'),
    Difference("flag: --n-predict as a default", "test_completion_unified", "assert 64 =="),
    Difference("flag: --verbose", "test_chat_template", '"__verbose" in'),
    Difference("flag: --verbose", "rerank_skips_prompt_cache", "log_path"),
    Difference("flag: --chat-template", "test_apply_chat_template", "START_OF_TURN_TOKEN"),
    Difference("flag: --pooling none", "embedding_pooling_none", "server.start()"),
    Difference("system_fingerprint", "completion", "system_fingerprint"),
    Difference("a seed", "completion_parallel_slots", "assert 0 > 10"),
    Difference("an event of a stream", "test_n_probs_stream", '"completion_probabilities"]) == 1'),
    Difference("the first chunk", "test_logprobs_stream", "assert '' is None"),
    Difference("a response at its token limit", "llama_telemetry", "completed is not None"),
    Difference("thinking", "-auto-", "prompt.endswith"),
    Difference("an effort that the template refuses", "effort_rejected", "== 400"),
    Difference("two assistant messages at the end", "chat_completion_req[messages7]", "200 == 400"),
    Difference("an image, for a model that reads none", "anthropic", "assert 400 == 500"),
    Difference("empty input", "anthropic_empty_messages", "assert 400 == 200"),
    Difference("empty input", "embedding_mixed_input[-False]", "assert 400 == 200"),
    Difference("routes that are not served", "models_sse", "assert 404 == 200"),
]
