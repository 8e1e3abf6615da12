"""What `Cluster` and the handle say of a call that cannot give what its author wants."""

import asyncio
import warnings
from types import SimpleNamespace

import pytest

from caravan import Cluster, ClusterError
from caravan.deploy.sdk.connection import Connection
from caravan.deploy.sdk.handle import HandleMethods
from caravan.server.app import create_app
from tests.support.api import HI

TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture
def cluster(url):
    """Its calls go to the scripted server, and it has no processes."""
    cluster = object.__new__(Cluster)
    cluster._stop, cluster._connection = SimpleNamespace(alive=True), Connection(url)
    return cluster


@pytest.fixture(scope="module")
def handle(models, scripted):
    handle = HandleMethods()
    handle._service = create_app(models, scripted).state.service
    return handle


@pytest.fixture(params=["generate", "stream", "handle.generate", "handle.stream"])
def text(request, cluster, handle):
    if not request.param.startswith("handle"):
        return lambda *args, **fields: "".join(getattr(cluster, request.param)(*args, **fields))

    async def call(*args, **fields):
        if request.param == "handle.generate":
            return await handle.generate(*args, **fields)
        return "".join([piece async for piece in handle.stream(*args, **fields)])

    return lambda *args, **fields: asyncio.run(call(*args, **fields))


def test_a_tool_call_points_to_request(text, gateway):
    for choice in ("required", TOOLS[0]):
        with pytest.raises(ClusterError, match=r"tool_choice asks .* request\("):
            text(HI, tools=TOOLS, tool_choice=choice)
    assert gateway.runs == []
    assert text(HI, tools=TOOLS) == "Hello there."
    gateway.reply = CALL
    with pytest.raises(ClusterError, match=r"the model made a tool call.* request\("):
        text(HI, tools=TOOLS)


def test_an_unknown_field_warns_at_the_callers_line(text, gateway):
    with pytest.warns(UserWarning, match="is ignored") as caught:
        assert text(HI, temprature=0, colour="red") == "Hello there."
    assert [(str(warning.message), warning.filename) for warning in caught] == [
        (f"{name} is not a field of /v1/chat/completions, and is ignored{hint}", __file__)
        for name, hint in (("temprature", "; did you mean temperature?"), ("colour", ""))
    ]


def test_the_fields_of_each_route_are_its_own(cluster, gateway):
    with warnings.catch_warnings(action="error", category=UserWarning):
        cluster.generate(HI, temperature=0, n_predict=2, reasoning_effort="low", echo=False)
        cluster.generate("Hi", echo=True, max_tokens=2)
    with pytest.warns(UserWarning, match=r"/tokenize, .*did you mean add_special\?"):
        cluster.request("/tokenize", {"content": "Hi", "add_specials": True})
    with pytest.raises(ClusterError, match="messages is given twice"):
        cluster.generate(HI, messages=HI)


def test_request_reads_the_replies_and_errors_of_every_api(cluster, handle, gateway):
    for request in (cluster.request, lambda *args: asyncio.run(handle.request(*args))):
        chat = {"model": "small", "messages": HI}
        assert request("/api/chat", chat)["message"]["content"] == "Hello there."
        replies = request("/completion", {"prompt": ["a", "b"]})
        assert [reply["content"] for reply in replies] == ["Hello there."] * 2
        with pytest.raises(ClusterError, match=r"^messages: "):
            request("/api/chat", chat | {"messages": 7})
