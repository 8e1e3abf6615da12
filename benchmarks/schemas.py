"""Sends varied schema-constrained requests to `caravan serve`, and validates each finished reply.

The replies are sampled at temperature 1, with speculation on. The seed fixes schemas and samples.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from jsonschema import Draft202012Validator

from benchmarks.command import run_main
from tests.support.server import serve

Schema = dict[str, Any]

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"
_CLIENTS = 4
_MAX_TOKENS = 160
_NAMES = ["name", "age", "city", "tags", "price", "ok", "kind", "größe", "a b"]
_VALUES = ["red", "red wine", "café", "日本", 'say "hi"', "", 7, -1.5, True, None]


def scalar(rng: random.Random) -> Schema:
    low = rng.randint(-50, 50)
    choices: list[Schema] = [
        {"type": "boolean"},
        {"enum": rng.sample(_VALUES, 3)},
        {"const": rng.choice(_VALUES)},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 200)},
        {"type": "integer", "exclusiveMinimum": low, "maximum": low + 40, "multipleOf": 5},
        {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + 1.5},
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 12)},
        {"type": ["string", "null"], "maxLength": 6},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": "ipv4"},
    ]
    return rng.choice(choices)


def value(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    match rng.choice(["scalar", "ref", "array", "object", "anyOf"]) if depth else "scalar":
        case "ref":
            defined = value(rng, depth - 1, definitions)
            name = f"d{len(definitions)}"
            definitions[name] = defined
            return {"$ref": f"#/$defs/{name}"}
        case "array":
            items = value(rng, depth - 1, definitions)
            return {"type": "array", "items": items, "minItems": rng.randint(0, 2), "maxItems": 2}
        case "object":
            return record(rng, depth - 1, definitions)
        case "anyOf":
            return {"anyOf": [value(rng, depth - 1, definitions), scalar(rng)]}
    return scalar(rng)


def record(rng: random.Random, depth: int, definitions: Schema) -> Schema:
    names = rng.sample(_NAMES, rng.randint(1, 2))
    return {
        "type": "object",
        "properties": {name: value(rng, depth, definitions) for name in names},
        "required": rng.sample(names, rng.randint(1, len(names))),
        "additionalProperties": False,
    }


def make_schema(rng: random.Random) -> Schema:
    definitions: Schema = {}
    return record(rng, 2, definitions) | {"$defs": definitions}


def try_one(http: httpx.Client, seed: int) -> Counter[str]:
    schema = make_schema(random.Random(seed))
    body = {
        "messages": [{"role": "user", "content": "Describe a person in JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "temperature": 1,
        "seed": seed,
        "max_tokens": _MAX_TOKENS,
    }
    response = http.post("/v1/chat/completions", json=body)
    if response.status_code != 200:
        print(f"failed: {response.text} for {json.dumps(schema)}", file=sys.stderr)
        return Counter(failed=1)
    [choice], usage = response.json()["choices"], response.json()["usage"]
    text = choice["message"]["content"]
    outcome = "cut off" if choice["finish_reason"] == "length" else _judge(text, schema)
    if outcome != "valid":
        print(f"{outcome}: {text} for {json.dumps(schema)}", file=sys.stderr)
    drafts = usage["completion_tokens_details"]
    return Counter(
        {
            outcome: 1,
            "tokens": usage["completion_tokens"],
            "drafts accepted": drafts["accepted_prediction_tokens"],
            "drafts rejected": drafts["rejected_prediction_tokens"],
        }
    )


def _judge(text: str, schema: Schema) -> str:
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        return "valid" if validator.is_valid(json.loads(text)) else "invalid"
    except ValueError:
        return "invalid"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = random.Random(arguments.seed).sample(range(2**31), arguments.requests)
    with (
        # A fixed gamma, because `auto` may rightly decline to draft at all.
        serve(_MODEL, "--threads", 1, "--speculation", 3, "--kv-cells", 2048) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        counts = sum(clients.map(lambda seed: try_one(http, seed), seeds), Counter[str]())
    outcomes = "valid", "invalid", "cut off", "failed"
    for name in (*outcomes, "tokens", "drafts accepted", "drafts rejected"):
        print(f"{name}: {counts[name]}")
    return int(bool(counts["invalid"] or counts["failed"] or not counts["valid"]))


if __name__ == "__main__":
    run_main(main)
