"""Conversations in the shapes that coding agents and chat front ends send."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest

from caravan.chat.model import ChatModel
from tests.support.api import call_text, events_of
from tests.support.templates import real_template

RULES = "Read a file before you change it, and keep each change small. " * 150
SHELL = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"command": {"type": "string"}},
    "required": ["command"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def models(served, thinker):
    # This template refuses a system message anywhere but first.
    strict = ChatModel(served.vocabulary, real_template("Qwen3.5-4B"))
    return [served, replace(thinker, name="thinker"), replace(served, name="strict", chat=strict)]


def claude_code(turn):
    cached = {"cache_control": {"type": "ephemeral"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Fix the test.", **cached}]},
        {"role": "system", "content": "These skills are available: review."},
    ]
    for i in range(turn):
        thought = {"type": "thinking", "thinking": "List the files.", "signature": ""}
        call = {"type": "tool_use", "id": f"toolu_{i}", "name": "shell", "input": {"command": "ls"}}
        found = [{"type": "text", "text": f"file{i}.py"}]
        result = {"type": "tool_result", "tool_use_id": f"toolu_{i}", "content": found}
        messages += [
            {"role": "assistant", "content": [thought, call]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": [{"type": "text", "text": f"Reminder {i}."}]},
        ]
    return "/v1/messages?beta=true", {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn}a;"},
            {"type": "text", "text": RULES, **cached},
        ],
        "messages": messages,
        "tools": [
            {"name": "shell", "description": "Runs a command.", "input_schema": SHELL},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "max_tokens": 32000,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def codex(turn):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    tools = [{"type": "function", "name": "shell", "parameters": SHELL, "strict": False}]
    namespace = {"type": "namespace", "name": "functions", "tools": tools}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [namespace]},
        message("developer", "The sandbox is read-only."),
        message("user", "Fix the test."),
    ]
    for i in range(turn):
        call = {"call_id": f"call_{i}", "name": "shell", "arguments": '{"command":"ls"}'}
        items += [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
            {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": f"call_{i}", "output": f"file{i}.py"},
            message("developer", f"Reminder {i}."),
        ]
    return "/v1/responses", {
        "instructions": RULES,
        "input": items,
        "tools": [{"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": str(turn)},
    }


def open_webui(turn):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Fix the test."}]
    for i in range(turn):
        function = {"name": "shell", "arguments": '{"command": "ls"}'}
        call = {"index": 0, "id": f"call_{i}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"call_{i}", "content": f"file{i}.py"},
            {"role": "system", "content": f"Reminder {i}."},
        ]
    return "/v1/chat/completions", {
        "messages": messages,
        "tools": [{"type": "function", "function": {"name": "shell", "parameters": SHELL}}],
        "stream_options": {"include_usage": True},
        "top_k": 40.0,
        "mirostat": 0,
        "keep_alive": "5m",
    }


@pytest.mark.parametrize("model", ["small", "thinker", "strict"])
@pytest.mark.parametrize("agent", [claude_code, codex, open_webui])
def test_each_turn_reuses_the_previous_prompt(http, gateway, prompt_text, agent, model):
    gateway.context, gateway.reply = 8192, call_text("shell", command="ls")
    for turn in range(4):
        path, body = agent(turn)
        response = http.post(path, json=body | {"model": model, "stream": True})
        assert response.status_code == 200, response.text
        assert not any("error" in event for event in events_of(response))
    for before, after in pairwise(run.sequences[0].prompt for run in gateway.runs):
        reused = math.ceil(0.95 * len(before))
        assert after[:reused] == before[:reused]
    prompt = prompt_text()
    places = [prompt.index(text) for i in range(3) for text in (f"file{i}.py", f"Reminder {i}.")]
    assert places == sorted(places)
    assert "additionalProperties" in prompt
    assert "billing" not in prompt


@pytest.mark.parametrize("path", ["/completion", "/completions"])
def test_continues_autocompletion(http, gateway, path):
    gateway.reply = "a + b\n\nprint(1)"
    stop = ["<|endoftext|>", "<|fim_prefix|>", "\n\n", "/src/", "```"]
    body = {
        "prompt": "return ",
        "stream": True,
        "n_predict": 4096,
        "temperature": 0.01,
        "stop": stop,
    }
    events = events_of(http.post(path, json=body))
    assert "".join(event["content"] for event in events) == "a + b"
