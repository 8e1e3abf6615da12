"""The handle's methods, without Ray. tests/system/test_examples.py calls them through Serve."""

import asyncio
import pickle

import pytest

from caravan import ClusterError
from caravan.config.access import AccessConfig
from caravan.config.keys import digest
from caravan.deploy.sdk.handle import HandleMethods
from caravan.server.app import create_app
from tests.support.api import HI

TOO_LONG = {"messages": [{"role": "user", "content": "a b " * 20_000}], "max_tokens": 1}


@pytest.fixture(scope="module")
def handle(models, scripted):
    access = AccessConfig()
    access.add_keys(frozenset([digest(b"a key, which a handle does not need")]))
    handle = HandleMethods()
    handle._service = create_app(models, scripted, access).state.service
    return handle


async def gather(pieces):
    return [piece async for piece in pieces]


@pytest.mark.parametrize(("prompt", "is_chat"), [("Hi", False), (HI, True)])
def test_text_whole_and_in_pieces(handle, prompt_text, prompt, is_chat):
    assert asyncio.run(handle.generate(prompt, max_tokens=2)) == "Hello there"
    assert ("<|im_start|>" in prompt_text()) == is_chat
    assert asyncio.run(gather(handle.stream(prompt))) == ["Hello", " there", "."]


def test_any_route(handle, vocabulary):
    reply = asyncio.run(handle.request("/tokenize", {"content": "Hi"}))
    assert reply["tokens"] == vocabulary.tokenize("Hi")


@pytest.mark.parametrize(
    ("call", "message", "status"),
    [
        (lambda handle: handle.generate("Hi", top_p=7), "top_p", 400),
        (lambda handle: gather(handle.stream("Hi", top_p=7)), "top_p", 400),
        (lambda handle: gather(handle.stream("Hi")), "the target broke", 500),
        (lambda handle: handle.request("/absent", {}), "Not Found", 404),
        (lambda handle: handle.request("/v1/messages", TOO_LONG), "prompt is too long", 400),
        (lambda handle: handle.generate("Hi", n=2), "n must be 1", None),
        (lambda handle: handle.request("/completion", {"stream": True}), "stream", None),
    ],
)
def test_errors_keep_their_status_between_processes(handle, gateway, call, message, status):
    gateway.fail_after = 1
    with pytest.raises(ClusterError, match=message) as raised:
        asyncio.run(call(handle))
    assert pickle.loads(pickle.dumps(raised.value)).status == status


def test_leaving_a_stream_frees_its_sequence(handle, gateway):
    async def leave():
        pieces = handle.stream("Hi")
        await anext(pieces)
        await pieces.aclose()
        async with asyncio.timeout(30):
            while not gateway.runs[0].closed:
                await asyncio.sleep(0.005)

    gateway.hold_after = 1
    asyncio.run(leave())
