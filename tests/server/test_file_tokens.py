"""A chat with pictures comes to the tokens that libmtmd makes of llama-server's prompt for it."""

import ctypes

import pytest

from caravan.config.schema import ModelConfig
from caravan.llama.library import mtmd_library
from caravan.llama.model import Model
from caravan.llama.projector import LlamaProjector
from caravan.server.models import ServedModel
from tests.server.files import image, text, user
from tests.support.pictures import colour_picture
from tests.support.tiny_projectors import Pair, reference_chunks


@pytest.fixture(scope="module")
def models(vision_model, quick_projector):
    config = ModelConfig(model=str(vision_model), mmproj=str(quick_projector))
    return [ServedModel.load(config, vision_model)]


def test_smolvlms_prompt_is_llama_servers(client, gateway, vision_model, quick_projector):
    gateway.projector = LlamaProjector(Pair(vision_model, quick_projector).spec())
    red, blue = colour_picture("red"), colour_picture("blue")
    messages = [
        user(image(red), text("\nWhat is it?")),
        {"role": "assistant", "content": "Red."},
        user(text("And"), text("these? "), image(blue), image(red)),
    ]
    client.chat.completions.create(model="any", messages=messages)
    prompt = [
        *("<|im_start|>User: ", red, "\nWhat is it?<end_of_utterance>\n"),
        *("Assistant: Red.<end_of_utterance>\nUser: And\nthese? ", blue, red),
        "<end_of_utterance>\nAssistant:",
    ]
    mtmd, expected = mtmd_library(), []
    with Model(vision_model) as model, reference_chunks(model, quick_projector, prompt) as found:
        for index in range(mtmd.mtmd_input_chunks_size(found[1])):
            chunk = mtmd.mtmd_input_chunks_get(found[1], index)
            cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())
            expected += tokens[:cells] if tokens else [-1] * cells
    assert [max(token, -1) for token in gateway.sequence.prompt] == expected
