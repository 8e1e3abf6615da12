"""SmolVLM reads generated pictures for the three APIs' own clients.

Run as a script, this serves the model and prints what the clients are told.
"""

import base64
import json
import sys

import pytest

from tests.support.isolated import can_isolate, run_isolated
from tests.support.pictures import word_picture
from tests.support.server import serve

QUESTIONS = "What word is written here?", "What colour is the background?"
PICTURES = {
    "openai": ("CAMEL", "red", "PNG"),
    "anthropic": ("RIVER", "green", "WEBP"),
    "ollama": ("STONE", "blue", "JPEG"),
}


def ask_openai(url, picture, question):
    from openai import OpenAI

    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    create = OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
    reply = create(model="m", messages=messages, temperature=0, max_tokens=16)
    usage = reply.usage
    tokens = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    return reply.choices[0].message.content, *tokens


def ask_anthropic(url, picture, question):
    from anthropic import Anthropic

    source = {"type": "base64", "media_type": "image/webp", "data": picture}
    content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    client = Anthropic(base_url=url, api_key="none")
    body = {"model": "m", "messages": [{"role": "user", "content": content}]}
    reply = client.messages.create(**body, max_tokens=16, extra_body={"temperature": 0})
    counted = client.messages.count_tokens(**body).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return reply.content[0].text, counted, reply.usage.cache_read_input_tokens


def ask_ollama(url, picture, question):
    from ollama import Client

    messages = [{"role": "user", "content": question, "images": [picture]}]
    reply = Client(url).chat("m", messages, options={"temperature": 0, "num_predict": 16})
    return reply.message.content, reply.prompt_eval_count, None


def converse(model, projector):
    told = {}
    with serve(model, "--mmproj", projector, "--name", "m", "--ctx-size", 1024) as server:
        for api, (word, colour, format) in PICTURES.items():
            file = word_picture(word, format=format, colour="white", ground=colour)
            ask, picture = globals()[f"ask_{api}"], base64.b64encode(file).decode()
            told[api] = [ask(server.url, picture, question) for question in QUESTIONS]
        [told["encoder"]] = server.replicas("encoder")
    return told


@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace")
def test_each_client_is_told_the_word_and_the_colour(vision_model, quick_projector, tmp_path):
    command = [sys.executable, "-m", "tests.system.test_seeing", vision_model, quick_projector]
    ended = run_isolated(*command, home=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    told = json.loads(ended.stdout)
    for api, (word, colour, _) in PICTURES.items():
        (read, *_), (seen, prompt_tokens, cached_tokens) = told[api]
        assert word in read.upper()
        assert colour in seen.lower()
        assert prompt_tokens > 64
        assert api == "ollama" or cached_tokens > 64
    assert (told["encoder"]["encoded_files"], told["encoder"]["cached_files"]) == (3, 0)


if __name__ == "__main__":
    print(json.dumps(converse(*sys.argv[1:])))
