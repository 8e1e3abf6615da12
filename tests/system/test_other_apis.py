"""What Ollama's, llama-server's and the Responses API ask of the real router and a real target."""

from datetime import UTC, datetime

import httpx

from benchmarks.churn import post
from tests.support.api import events_of
from tests.support.server import serve, wait_until


def test_a_pulled_model_sleeps_on_time_reports_its_prefill_and_remembers(small_model):
    name = str(small_model)

    def seconds_left():
        cards = server.get("/api/ps").json()["models"]
        ends = [datetime.fromisoformat(card["expires_at"]) for card in cards]
        return [(end - datetime.now(UTC)).total_seconds() for end in ends]

    with serve() as server:
        assert post(server, "/api/pull", model=name, stream=False).json() == {"status": "success"}
        assert seconds_left() == []
        assert post(server, "/api/generate", model=name, keep_alive="1h").json()["done"]
        wait_until(lambda: 3000 < seconds_left()[0] <= 3600)

        first = post(server, "/v1/responses", model=name, input="Hi", max_output_tokens=4).json()
        assert server.get("/cluster").json()["stored_responses_bytes"] > 0
        fields = {"input": "word " * 700, "previous_response_id": first["id"], "stream": True}
        fields |= {"model": name, "max_output_tokens": 1, "return_progress": True}
        events = events_of(post(server, "/v1/responses", **fields))
        reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
        read = [report["processed"] for report in reports]
        assert read == sorted(set(read))
        assert read[0] == reports[0]["cache"] >= first["usage"]["input_tokens"]
        assert read[-1] == events[-1]["response"]["usage"]["input_tokens"]

        options = {"num_predict": 2}
        body = {"model": name, "prompt": "Hi", "stream": False, "options": options}
        assert post(server, "/api/generate", **body, keep_alive=0).json()["eval_count"] == 2
        wait_until(lambda: seconds_left() == [])
        url = f"{server.url}/api/delete"
        assert httpx.request("DELETE", url, json={"model": name}, trust_env=False).is_success
        assert server.get("/api/tags").json() == {"models": []}
