"""Keys, limits, separate caches and CORS."""

import asyncio
import json
from dataclasses import replace

import anthropic
import httpx
import openai
import pytest
import schemathesis

from caravan.cluster.routing.allowance import Allowance, AllowanceCall
from caravan.config.access import AccessConfig
from caravan.config.changes import ChangeStatus
from caravan.config.keys import keys_in_list
from caravan.config.schema import Config
from caravan.server.app import create_app
from caravan.server.dialects.endpoints import ENDPOINTS
from tests.support.api import GENERATING, HI, listening

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
ANN, BOB = {"authorization": "Bearer ann-key"}, {"x-api-key": "bob-key"}
PAGE = {"origin": "https://chat.example"}


@pytest.fixture(scope="module")
def models(served):
    return [served, replace(served, name="embedder", task="embed")]


def guarded(models, gateway, keys="ann-key,bob-key", **settings):
    access = AccessConfig(**settings)
    if keys:
        access.add_keys(keys_in_list(keys, "keys"))
    return create_app(models, gateway, access)


@pytest.fixture(scope="module")
def url(models, scripted):
    with listening(guarded(models, scripted)) as url:
        yield url


def connect(app, root_path=""):
    transport = httpx.ASGITransport(app, root_path=root_path)
    return httpx.AsyncClient(transport=transport, base_url="http://test")


def call(app, headers, path=CHAT, method="POST", root_path="", **fields):
    body = GENERATING.get(path, {}) | fields
    return asyncio.run(connect(app, root_path).request(method, path, headers=headers, json=body))


def test_every_route_but_health_and_the_dashboards_shell_needs_a_key(http, gateway):
    documented = http.get("/openapi.json", headers=ANN).json()["paths"]
    assert {endpoint.path for endpoint in ENDPOINTS} < documented.keys()
    others = [
        "/openapi.json",
        "/dashboard/data",
        "/v1/models/health",
    ]
    for path in [*documented.keys() - {"/health"}, *others, "/health/"]:
        for method in ("GET", "POST"):
            response = http.request(method, path, json=GENERATING.get(path))
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert not gateway.runs
    assert http.get("/health").status_code == 200


def test_health_is_open_under_a_route_prefix(models, gateway):
    app = guarded(models, gateway)
    assert call(app, {}, "/llm/health", "GET", "/llm").status_code == 200
    assert call(app, {}, "/llm/cluster", "GET", "/llm").status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (ANN, 200),
        (BOB, 200),
        ({"authorization": "bearer  bob-key"}, 200),
        ({"authorization": "Bearer placeholder"} | BOB, 200),
        (ANN | {"x-api-key": "placeholder"}, 200),
        ({"authorization": "Bearer ann-ke"}, 401),
        ({"authorization": "Bearer ann-key2"}, 401),
        ({"authorization": "Bearer ANN-KEY"}, 401),
        ({"authorization": "Basic ann-key"}, 401),
        ({"authorization": "Bearer", "x-api-key": ""}, 401),
        ({"x-api-key": "ann-kéy".encode()}, 401),
    ],
)
def test_a_key_comes_in_either_header_and_is_never_repeated(http, headers, status):
    response = http.get("/v1/models", headers=headers)
    assert response.status_code == status
    assert "ann-" not in response.text + str(response.headers)


def test_each_client_understands_the_refusal_and_gets_in_with_a_key(client, claude):
    with pytest.raises(openai.AuthenticationError) as raised:
        client.chat.completions.create(model="small", messages=HI)
    assert raised.value.code == "invalid_api_key"
    request = {"model": "small", "messages": HI, "max_tokens": 8}
    for attempt in (claude.models.list, lambda: claude.messages.create(**request)):
        with pytest.raises(anthropic.AuthenticationError) as raised:
            attempt()
        assert raised.value.body["type"] == "error"
        assert raised.value.body["error"]["type"] == "authentication_error"
    assert client.with_options(api_key="ann-key").chat.completions.create(**request).choices
    assert claude.with_options(api_key="bob-key").messages.create(**request).content


def test_the_spec_tells_of_the_keys(http):
    spec = http.get("/openapi.json", headers=ANN).json()
    schemathesis.openapi.from_dict(spec).validate()
    assert (len(spec["security"]), spec["paths"]["/health"]["get"]["security"]) == (2, [])


@pytest.mark.parametrize("path", GENERATING)
def test_a_key_keeps_its_cache_and_no_salt_reaches_anothers(http, gateway, path):
    def salt(headers, **fields):
        assert http.post(path, json=GENERATING[path] | fields, headers=headers).status_code == 200
        return gateway.sequence.cache_salt

    anns = salt(ANN)
    assert salt({"x-api-key": "ann-key"}) == anns
    assert len({anns, salt(ANN, cache_salt="x"), salt(BOB), salt(BOB, cache_salt=anns)}) == 4
    assert "ann-key" not in repr(gateway.runs[0].sequences)


def test_keys_that_share_a_cache_still_take_turns(models, gateway):
    app = guarded(models, gateway, share_cache=True)
    call(app, ANN)
    call(app, BOB, tenant=gateway.sequence.tenant)
    call(app, BOB, "/v1/embeddings", input="Hi")
    anns, bobs, embedded = (run.sequences[0] for run in gateway.runs)
    assert anns.cache_salt == bobs.cache_salt
    assert anns.tenant != bobs.tenant == embedded.tenant


def test_each_key_has_its_own_rate(models, gateway, monkeypatch):
    now_s = 0.0
    monkeypatch.setattr("caravan.server.http.caller.monotonic", lambda: now_s)
    app = guarded(models, gateway, requests_per_minute=2)
    assert [call(app, ANN).status_code for _ in range(3)] == [200, 200, 429]
    assert call(app, BOB).status_code == call(app, ANN, "/v1/models", "GET").status_code == 200
    now_s = 10.0
    refusal = call(app, ANN, MESSAGES)
    assert refusal.headers["retry-after"] == "20"
    assert refusal.json()["error"]["type"] == "rate_limit_error"
    now_s += 20
    assert [call(app, ANN).status_code for _ in range(2)] == [200, 429]
    now_s += 3600
    assert [call(app, ANN).status_code for _ in range(3)] == [200, 200, 429]


def test_without_keys_a_limit_is_for_everyone_together(models, gateway):
    app = guarded(models, gateway, keys=None, requests_per_minute=1)
    assert [call(app, headers).status_code for headers in (ANN, BOB)] == [200, 429]


@pytest.mark.parametrize("ending", ["finished", "failed", "abandoned"])
def test_a_request_holds_one_of_its_keys_places_until_it_ends(models, gateway, ending):
    http = connect(guarded(models, gateway, concurrent_requests=1))

    async def status(headers):
        return (await http.post("/tokenize", json={"content": "a"}, headers=headers)).status_code

    async def scenario():
        gateway.hold_after, gateway.fail_after = 1, 2 if ending == "failed" else None
        body = json.dumps({"messages": HI, "stream": True})
        held = asyncio.create_task(http.post(CHAT, content=body, headers=ANN))
        while not gateway.runs:
            await asyncio.sleep(0.005)
        assert (await status(ANN), await status(BOB)) == (429, 200)
        held.cancel() if ending == "abandoned" else gateway.release()
        await asyncio.wait([held])
        assert [await status(ANN), await status(ANN)] == [200, 200]

    asyncio.run(scenario())


def two_ingresses(models, gateway, **limits):
    config = Config(models=[{"model": "m.gguf"}], ingresses=2, access=limits)
    config.access.add_keys(keys_in_list("ann-key,bob-key", "keys"))
    return [create_app(models, gateway, config.access, config) for _ in range(2)]


def test_a_keys_rate_holds_across_ingresses_and_without_the_router(models, gateway):
    apps = two_ingresses(models, gateway, requests_per_minute=3)
    assert [call(app, ANN).status_code for app in apps * 2] == [200, 200, 200, 429]
    gateway.router_monitor = None
    assert [call(apps[0], BOB).status_code for _ in range(4)] == [200, 200, 200, 429]


def test_a_keys_places_are_counted_across_ingresses(models, gateway):
    one, other = map(connect, two_ingresses(models, gateway, concurrent_requests=1))

    async def status(headers):
        return (await other.post("/tokenize", json={"content": "a"}, headers=headers)).status_code

    async def scenario():
        gateway.hold_after = 1
        held = asyncio.create_task(one.post(CHAT, json={"messages": HI}, headers=ANN))
        while not gateway.runs:
            await asyncio.sleep(0.005)
        assert (await status(ANN), await status(BOB)) == (429, 200)
        gateway.release()
        assert ((await held).status_code, await status(ANN)) == (200, 200)

    asyncio.run(scenario())


def test_a_dead_ingress_gives_its_places_back():
    allowance = Allowance()
    assert allowance.answer(AllowanceCall("", "dead", 0, True, most_open=1), 0) is None
    ask = AllowanceCall("", "alive", 0, True, most_open=1)
    assert [bool(allowance.answer(ask, now_s)) for now_s in (1, 10)] == [True, False]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "llm.example"}, 200),  # a program behind a proxy
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "http://[::1]:8000"}, 200),
        ({"origin": "http://127.0.0.1"}, 200),
        ({"origin": "vscode-webview://abc"}, 200),
        ({"origin": "https://listed.example"}, 200),
        ({"origin": "https://other.example", "content-type": "text/plain"}, 403),
        ({"origin": "http://rebound.example:8000", "host": "rebound.example:8000"}, 403),
        ({"origin": "http://localhost.other.example"}, 403),
        ({"origin": "http://127.0.0.1.other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://["}, 403),
    ],
)
def test_without_keys_only_this_machines_pages_may_call(models, gateway, headers, status):
    app = guarded(models, gateway, keys=None, cors_origins="https://listed.example")
    reply = asyncio.run(
        connect(app).post(f"http://127.0.0.1{CHAT}", json={"messages": HI}, headers=headers)
    )
    assert (reply.status_code, len(gateway.runs)) == (status, status == 200)
    assert ("cors_origins" in reply.text) == (status == 403)


def test_a_page_may_call_its_own_site_only_beyond_loopback_or_through_tls(models, gateway):
    http = connect(guarded(models, gateway, keys=None))

    def status(address, **headers):
        url = f"http://{address}/v1/models"
        return asyncio.run(http.get(url, headers={"host": "llm.example"} | headers)).status_code

    for header in ({"origin": "http://llm.example"}, {"referer": "http://llm.example/page"}):
        assert (status("10.0.0.5", **header), status("127.0.0.1", **header)) == (200, 403)
    assert status("127.0.0.1", origin="https://llm.example") == 200
    assert status("10.0.0.5", origin="https://other.example") == 403
    assert status("127.0.0.1", referer="https://other.example/a-link") == 200


def test_cors_is_off_by_default(http):
    preflight = http.options(CHAT, headers=PAGE | {"access-control-request-method": "POST"})
    for response in (preflight, http.get("/v1/models", headers=ANN | PAGE)):
        assert "access-control-allow-origin" not in response.headers


def test_cors_lets_in_only_the_listed_pages_and_they_still_need_a_key(models, gateway):
    app = guarded(models, gateway, cors_origins="https://Chat.example:443/, http://localhost:3000")
    asked = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-os",
    }
    preflight = call(app, PAGE | asked, method="OPTIONS")
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    for response, status in (preflight, 200), (call(app, PAGE), 401), (call(app, PAGE | ANN), 200):
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == PAGE["origin"]
    other = call(app, ANN | {"origin": "https://other.example"})
    assert "access-control-allow-origin" not in other.headers


class Registrar:
    async def apply(self, change):
        yield ChangeStatus("done", "")


@pytest.mark.parametrize(
    ("keys", "admin", "client", "headers", "status"),
    [
        (None, None, "127.0.0.1", {}, 200),
        (None, None, "10.0.0.5", {}, 403),
        (None, None, "127.0.0.1", {"origin": "http://localhost:3000"}, 403),
        (None, None, "127.0.0.1", {"x-forwarded-for": "10.0.0.5"}, 403),
        (None, None, "127.0.0.1", {"host": "llm.example"}, 403),
        ("ann", None, "127.0.0.1", {"x-api-key": "ann"}, 403),
        ("ann", "root", "127.0.0.1", {"x-api-key": "ann"}, 403),
        ("ann", "root", "127.0.0.1", {"x-api-key": "bob"}, 401),
        (None, "root", "127.0.0.1", {}, 403),
        ("ann", "root", "10.0.0.5", {"authorization": "Bearer root"}, 200),
    ],
)
@pytest.mark.parametrize("path", ["/models/load", "/models/unload", "/reload"])
def test_who_may_change_models(models, gateway, path, keys, admin, client, headers, status):
    access = AccessConfig()
    for key, is_admin in ((keys, False), (admin, True)):
        access.add_keys(keys_in_list(key, "") if key else frozenset(), admin=is_admin)
    app = create_app(models, gateway, access, registrar=Registrar())
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(client, 1)))
    body = {} if path == "/reload" else {"model": "m"}
    reply = asyncio.run(http.post(f"http://127.0.0.1{path}", json=body, headers=headers))
    assert reply.status_code == status
