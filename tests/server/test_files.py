"""Images and sounds through every API, as far as the gateway."""

import asyncio
import base64
import json
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from starlette.testclient import TestClient

from caravan.cluster.gateway import OverloadedError, UnavailableError
from caravan.cluster.messages import ONE_OFF
from caravan.config.access import AccessConfig
from caravan.config.keys import keys_in_list
from caravan.config.schema import Config, ModelConfig
from caravan.server import limits, service
from caravan.server.app import create_app
from caravan.server.dialects import parts
from caravan.server.files import sources
from caravan.server.models import ServedModel
from tests.server.files import CAT, DOG, SOUND, audio, b64, block, image, input_image, text, user
from tests.support.api import listening
from tests.support.scripted_projector import BROKEN, ScriptedProjector
from tests.support.server import wait_until
from tests.support.tiny_projectors import write_tiny_pair

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
MARKER = "<__media__>"
FILE_TOKENS = 42


@pytest.fixture(scope="module")
def models(served):
    return [
        replace(served, name="sees", modalities=frozenset({"image"})),
        replace(served, name="both", modalities=frozenset({"image", "audio"})),
        replace(served, name="blind"),
        replace(served, name="embedder", task="embed"),
    ]


@pytest.fixture
def shown(gateway, vocabulary):
    """The latest prompt as text, with the name of each file in the place of its tokens."""

    def read():
        prompt = "".join(f"({token})" for token in gateway.sequence.prompt)
        for file, layout, _ in gateway.runs[-1].attachments:
            name = {CAT: "[cat]", DOG: "[dog]", SOUND: "[sound]"}[file.data]
            spelled = "".join(f"({token})" for token in vocabulary.tokenize(name))
            own = "".join(f"({token})" for token in layout.tokens())
            assert own in prompt
            prompt = prompt.replace(own, spelled, 1)
        return vocabulary.detokenize(list(map(int, prompt[1:-1].split(")("))), special=True)

    return read


def asking(file):
    """For each route, a body with that file and a dog, and where it has the file."""
    raw = {"prompt_string": f"{MARKER}{MARKER}Which?", "multimodal_data": [b64(file), b64(DOG)]}
    chat = {"messages": [user(image(file), image(DOG), text("Which?"))]}
    blocks = [user(block(file), block(DOG), text("Which?"))]
    items = [user(input_image(file), input_image(DOG), text("Which?"))]
    images = {"images": [b64(file), b64(DOG)], "stream": False}
    return {
        CHAT: (chat, "messages[0].content[0]"),
        "/chat/completions": (chat, "messages[0].content[0]"),
        RESPONSES: ({"input": items}, "input[0].content[0]"),
        MESSAGES: ({"messages": blocks, "max_tokens": 9}, "messages[0].content[0]"),
        "/api/chat": (
            {"messages": [{"role": "user", "content": "Which?"} | images], "stream": False},
            "messages[0].images[0]",
        ),
        "/api/generate": ({"prompt": "Which?"} | images, "images[0]"),
        "/completion": ({"prompt": raw}, "prompt.multimodal_data[0]"),
        "/v1/completions": ({"prompt": raw}, "prompt.multimodal_data[0]"),
    }


PATHS = list(asking(CAT))


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize("path", PATHS)
def test_every_api_takes_images_and_counts_them(http, gateway, shown, path):
    body, field = asking(CAT)[path]
    reply = http.post(path, json=body).json()
    assert "[cat][dog]Which?" in shown()
    assert gateway.runs[-1].attachments[0].field == field
    counts = reply | reply.get("usage", {})
    names = "prompt_tokens", "input_tokens", "prompt_eval_count", "tokens_evaluated"
    assert [counts[name] for name in names if name in counts] == [len(gateway.sequence.prompt)]
    assert min(reply.get("context", [0])) >= 0


@pytest.mark.parametrize("path", PATHS)
def test_a_broken_image_or_a_blind_model_is_a_400_that_names_the_part(http, gateway, path):
    body, field = asking(BROKEN)[path]
    expected = f"Could not process image at {field}: it is damaged"
    assert refusal(http.post(path, json=body)) == expected
    assert refusal(http.post(path, json=body | {"stream": True})) == expected
    blind = refusal(http.post(path, json=body | {"model": "blind"}))
    assert blind.startswith("Could not process image at ")
    assert "not supported by this model" in blind
    assert not gateway.runs


@pytest.mark.parametrize(
    ("path", "counter"),
    [(CHAT, "input_tokens"), (RESPONSES, "input_tokens"), (MESSAGES, "count_tokens")],
)
def test_the_counting_routes_count_images(http, gateway, path, counter):
    body, _ = asking(CAT)[path]
    http.post(path, json=body)
    counted = http.post(f"{path}/{counter}", json=body).json()["input_tokens"]
    assert counted == len(gateway.sequence.prompt) > 2 * FILE_TOKENS


def test_an_applied_template_completes_to_the_same_prompt(http, gateway):
    body, _ = asking(CAT)[CHAT]
    http.post(CHAT, json=body)
    expected, prompt = gateway.sequence.prompt, http.post("/apply-template", json=body).json()
    assert prompt["prompt"].count(http.get("/props").json()["media_marker"]) == 2
    raw = {"prompt_string": prompt["prompt"], "multimodal_data": [b64(CAT), b64(DOG)]}
    assert http.post("/completion", json={"prompt": raw}).is_success
    assert gateway.sequence.prompt == expected
    raw["multimodal_data"].pop()
    assert "prompt.prompt_string" in refusal(http.post("/completion", json={"prompt": raw}))


def test_parts_are_joined_as_llama_server_joins_them(client, gateway, shown):
    first = user(text(""), text("a"), text("b"), image(CAT), text("c"), text("d"), image(DOG))
    history = [first, {"role": "assistant", "content": "ok"}, user(image(CAT))]
    client.chat.completions.create(model="sees", messages=history)
    assert "user\na\nb[cat]c\nd[dog]<" in shown()
    assert shown().count("[cat]") == 2
    assert [file.data for file, *_ in gateway.laid_out] == [CAT, DOG]


def test_a_tool_may_answer_with_an_image(claude, client, shown):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Seen:"), block(CAT)]}
    messages = [user(text("Go")), {"role": "assistant", "content": [call]}, user(result)]
    claude.messages.create(model="sees", messages=messages, max_tokens=9)
    assert "Seen:[cat]" in shown()
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [input_image(DOG)]}
    client.responses.create(model="sees", input=[user(text("Go")), call, output])
    assert "[dog]" in shown()


def test_a_stored_response_keeps_its_images(client, shown):
    first = client.responses.create(model="sees", input=[user(input_image(CAT), text("One"))])
    items = [user(input_image(DOG), text("Two"))]
    client.responses.create(model="sees", input=items, previous_response_id=first.id)
    assert shown().index("[cat]One") < shown().index("[dog]Two")


def test_a_sound_needs_a_model_that_hears(http, gateway, shown):
    chat = {"messages": [user(audio(SOUND), image(CAT))]}
    ollama = {"prompt": "Hi", "images": [b64(SOUND), b64(CAT)], "stream": False}
    for path, body in ((CHAT, chat), ("/api/generate", ollama)):
        assert "audio input is not supported" in refusal(http.post(path, json=body))
        assert http.post(path, json=body | {"model": "both"}).is_success
        assert "[sound][cat]" in shown()
        assert [one.file.kind for one in gateway.runs[-1].attachments] == ["audio", "image"]


def test_a_raw_prompt_of_ollamas_places_its_images(http, shown):
    body = {"prompt": "a[img-1]b[img-1]", "images": [b64(CAT), b64(DOG)], "raw": True}
    assert http.post("/api/generate", json=body).is_success
    assert shown().endswith("[cat]a[dog]b[img-1]")


def test_the_routes_that_describe_a_model_say_what_it_takes(http):
    cards = {card["id"]: card["architecture"] for card in http.get("/v1/models").json()["data"]}
    for name, kinds in (("blind", []), ("sees", ["image"]), ("both", ["image", "audio"])):
        assert cards[name]["input_modalities"] == ["text", *kinds]
        able = {"vision": "image" in kinds, "audio": "audio" in kinds}
        assert http.get(f"/props?model={name}").json()["modalities"] == able | {"video": False}
        listed = http.post("/api/show", json={"model": name}).json()["capabilities"]
        assert {word: word in listed for word in able} == able


RAW = {"prompt_string": MARKER, "multimodal_data": [b64(CAT)]}


def with_url(url):
    return {"messages": [user({"type": "image_url", "image_url": {"url": url}})]}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, with_url("data:image/png;base64,@@@@"), "content[0]: its data is not valid base64"),
        (CHAT, with_url("data:image/png;base64,QUJDé"), "not valid base64"),
        (CHAT, with_url("data:image/png;base64,"), "it is empty"),
        (CHAT, with_url("data:image/png,abc"), ";base64,"),
        (CHAT, with_url(""), "needs base64 data or a URL"),
        (CHAT, with_url("file:///absent.png"), "must begin with data:, http: or https:"),
        (CHAT, {"messages": [user(text("Hi"))], "prediction": {"content": [image(CAT)]}}, "only"),
        (RESPONSES, {"input": [user({"type": "input_image", "file_id": "f"})]}, "[0].file_id"),
        (
            f"{MESSAGES}/count_tokens",
            {"messages": [user({"type": "image", "source": {"type": "file", "file_id": "f"}})]},
            "[0].source.file_id",
        ),
        ("/api/generate", {"images": [7]}, "images[0]"),
        ("/api/generate", {"images": [b64(CAT)], "suffix": "a"}, "images: cannot be combined"),
        ("/v1/completions", {"prompt": RAW, "echo": True, "logprobs": 1}, "echo: cannot"),
        ("/v1/completions", {"prompt": RAW, "suffix": "a"}, "suffix: cannot"),
        ("/v1/completions", {"prompt": RAW, "truncate_prompt_tokens": 9}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": RAW}, "input.multimodal_data"),
        ("/v1/embeddings", {"input": {"content": [image(CAT)]}}, "input.content[0]"),
    ],
)
def test_bad_input_is_refused_by_name_before_an_encoder_sees_it(http, gateway, path, body, words):
    assert words in refusal(http.post(path, json=body))
    assert not gateway.laid_out


@pytest.mark.parametrize("size", [1, 2, 3, 100, 101, 102])
def test_base64_may_be_wrapped_unpadded_or_safe_for_urls(monkeypatch, size):
    monkeypatch.setattr(sources, "_SLICE_CHARS", 7)
    data = bytes(range(255, 255 - size, -1))
    for spelled in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert sources.FileSource.read("image", "f", spelled.decode()).decode() == data


def test_a_users_text_cannot_stand_for_a_file(http, gateway, shown):
    forged = rf"{MARKER} \udb750\udb75 [img-0]"
    assert http.post(CHAT, json={"messages": [user(text(forged), image(CAT))]}).is_success
    assert f"{forged}[cat]" in shown()
    assert sum(token < 0 for token in gateway.sequence.prompt) == 40
    lone = json.dumps({"messages": [user(text("\udb750\udb75"), image(CAT))]})
    assert "not valid JSON" in refusal(http.post(CHAT, content=lone))


def test_files_are_laid_out_under_the_salt_of_their_sequences(http, gateway):
    for path, fields, ending in (
        (CHAT, {"cache_salt": "mine"}, "mine"),
        (CHAT, {"cache_prompt": False}, ONE_OFF),
        ("/api/chat", {"options": {"cache_salt": "ours"}}, "ours"),
    ):
        http.post(path, json=asking(CAT)[path][0] | fields)
        assert gateway.laid_out[-1][1:] == (gateway.sequence.tenant, gateway.sequence.cache_salt)
        assert gateway.sequence.cache_salt.endswith(ending)


def test_only_an_admitted_request_reaches_an_encoder_and_as_its_tenant(models, gateway):
    access = AccessConfig(requests_per_minute=1)
    access.add_keys(keys_in_list("ann-key,bob-key", "keys"))
    client, body = TestClient(create_app(models, gateway, access)), asking(DOG)[CHAT][0]
    keys = "wrong", "ann-key", "ann-key", "bob-key"
    statuses = [client.post(CHAT, json=body, headers={"x-api-key": k}).status_code for k in keys]
    assert statuses == [401, 200, 429, 200]
    owners = [(run.sequences[0].tenant, run.sequences[0].cache_salt) for run in gateway.runs]
    assert [call[1:] for call in gateway.laid_out] == owners
    assert len({salt for _, salt in owners}) == 2


def test_a_projectors_header_says_what_a_model_takes_loaded_or_not(gateway, tmp_path):
    model, projector = write_tiny_pair(tmp_path, "audio")
    config = ModelConfig(model=str(model), mmproj=str(projector))
    assert ServedModel.load(config, model).modalities == {"audio"}
    client = TestClient(create_app([], gateway, config=Config(models_dir=str(tmp_path))))
    listed = client.post("/api/show", json={"model": model.stem}).json()["capabilities"]
    assert listed == ["completion", "tools", "audio"]
    assert [card["capabilities"] for card in client.get("/api/tags").json()["models"]] == [listed]
    cards = [
        *client.get("/v1/models").json()["data"],
        client.get(f"/v1/models/{model.stem}").json(),
    ]
    assert [card["architecture"]["input_modalities"] for card in cards] == [["text", "audio"]] * 2


def test_truncation_counts_images_and_attaches_only_those_that_stay(http, gateway):
    gateway.context, gateway.projector = 1000, ScriptedProjector(cells=100)
    files = [b"picture %d" % n for n in range(9)]
    answer = {"role": "assistant", "content": "ok"}
    body = {"messages": [m for file in files for m in (user(image(file)), answer)][:-1]}
    assert "maximum context length" in refusal(http.post(CHAT, json=body))
    reply = http.post(CHAT, json=body | {"truncate_prompt_tokens": -1}).json()
    kept = files[reply["truncation_report"]["messages"] // 2 :]
    assert 2 <= len(kept) <= 4  # half a context goes at a time, and not all but the last turn
    assert [one.file.data for one in gateway.runs[-1].attachments] == kept
    assert sum(token < 0 for token in gateway.sequence.prompt) == 200 * len(kept)
    gateway.context = 150
    for body in ({"raw": True}, {}):
        response = http.post("/api/generate", json=body | {"images": [b64(CAT)]})
        assert "maximum context length" in refusal(response)


def test_limits_on_files_come_before_any_work(http, gateway, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(parts, "MAX_FILES", 3)
    for files, words in (([CAT, bytes(101)], "[1]: it is over"), ([CAT] * 4, "[3]: the request")):
        body = {"messages": [user(*map(image, files))]}
        assert words in refusal(http.post(CHAT, json=body))
    assert not gateway.laid_out
    body = {"messages": [user(*[image(bytes(100))] * 3)]}
    assert http.post(CHAT, json=body).is_success
    monkeypatch.setattr(limits, "FILE_TOKENS", 3 * FILE_TOKENS - 1)
    assert "files together" in refusal(http.post(f"{CHAT}/input_tokens", json=body))


def test_only_files_may_take_a_body_past_the_limit_on_text(http, gateway):
    large = json.dumps({"messages": [user(image(bytes(limits.BODY_BYTES * 3 // 4 + 99)))]})
    assert http.post(CHAT, content=large).is_success
    padded = json.dumps(asking(CAT)[CHAT][0]).ljust(limits.BODY_BYTES + 999)
    for path, body in ((CHAT, padded), (CHAT, '{"model":"blind",' + large[1:])):
        assert str(limits.BODY_BYTES) in refusal(http.post(path, content=body), 413)


def test_a_stored_conversation_has_the_same_two_limits(http, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 2000)
    monkeypatch.setattr(limits, "BODY_WITH_FILES_BYTES", 10_000)

    def continued(*contents):
        previous = None
        for content in contents:
            body = {"input": [user(content)], "previous_response_id": previous, "max_tokens": 1}
            previous = (response := http.post(RESPONSES, json=body)).json().get("id")
        return response

    assert continued(*[input_image(bytes(3000))] * 3).is_success
    assert "stored conversation" in refusal(continued(*[input_image(bytes(3000))] * 4))
    assert "stored conversation" in refusal(continued(*[text("word " * 220)] * 3))


class SlowEncoder:
    def __init__(self, gateway, monkeypatch):
        self.is_awake, self.waiting, self.error = False, 0, None
        self._lay_out = gateway.lay_out
        monkeypatch.setattr(gateway, "lay_out", self.lay_out)
        monkeypatch.setattr(service, "_BRIEF_WAIT_S", 0.01)

    async def lay_out(self, *args):
        self.waiting += 1
        try:
            while not self.is_awake:
                await asyncio.sleep(0.005)
        finally:
            self.waiting -= 1
        if self.error:
            raise self.error
        return await self._lay_out(*args)


@pytest.fixture
def encoder(gateway, monkeypatch):
    return SlowEncoder(gateway, monkeypatch)


@pytest.fixture(scope="module")
def lively(models, scripted):
    with listening(create_app(models, scripted, keep_alive_s=0.02)) as url:
        yield url


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/api/chat", "/completion"])
@pytest.mark.parametrize("file", [CAT, BROKEN])
def test_a_stream_has_heartbeats_while_its_encoder_wakes(
    http, lively, gateway, encoder, shown, path, file
):
    body, field = asking(file)[path]
    with http.stream("POST", lively + path, json=body | {"stream": True}) as response:
        next(chunks := response.iter_text())
        assert encoder.waiting
        encoder.is_awake = True
        rest = "".join(chunks)
    if file == BROKEN:
        assert f"Could not process image at {field}" in rest
    else:
        assert "Hello" in rest
        assert "[cat][dog]Which?" in shown()
        assert gateway.sequence.max_tokens + len(gateway.sequence.prompt) <= gateway.context


@pytest.mark.parametrize("stream", [False, True])
def test_a_few_files_wait_at_once_and_only_while_the_client_does(url, gateway, encoder, stream):
    body = {"messages": [user(*(image(b"%d" % n) for n in range(9)))], "stream": stream}
    address = urlsplit(url)
    with closing(HTTPConnection(address.hostname, address.port)) as connection:
        connection.request("POST", CHAT, json.dumps(body))
        wait_until(lambda: encoder.waiting)
        assert encoder.waiting == 4
    wait_until(lambda: not encoder.waiting)
    assert not gateway.runs


@pytest.mark.parametrize(("error", "status"), [(OverloadedError, 429), (UnavailableError, 503)])
def test_a_full_or_absent_encoder_is_a_status(http, gateway, encoder, error, status):
    encoder.is_awake, encoder.error = True, error("no room", retry_after_s=7)
    response = http.post(CHAT, json=asking(CAT)[CHAT][0])
    assert (refusal(response, status), response.headers["retry-after"]) == ("no room", "7")
    assert not gateway.runs


def test_a_computer_tools_items_are_skipped_with_their_screenshots(http):
    screenshot = input_image(CAT) | {"type": "computer_screenshot"}
    items = [
        user(text("Open it.")),
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "c", "output": screenshot},
    ]
    whole, alone = (http.post(RESPONSES, json={"input": some}) for some in (items, items[:1]))
    assert whole.json()["usage"]["input_tokens"] == alone.json()["usage"]["input_tokens"]


def test_a_call_from_inside_the_cluster_takes_images(models, gateway, shown):
    async def call():
        inside = create_app(models, gateway).state.service
        return [
            chunk async for chunk in inside.call(CHAT, json.dumps(asking(CAT)[CHAT][0]).encode())
        ]

    assert b"Hello" in asyncio.run(call())[0]
    assert "[cat][dog]Which?" in shown()
