"""A file keeps its place in the prompt, whatever the template does with its message."""

import pytest

from caravan.chat.files import file_mark
from caravan.chat.model import ChatModel
from caravan.chat.request import ChatError, ChatRequest
from caravan.cluster.media import Attachment, MediaFile
from tests.chat.helpers import SmallVocabulary
from tests.support.scripted_projector import ScriptedProjector
from tests.support.templates import real_template, real_vocabulary

VOCABULARY = SmallVocabulary(tags_are_control=True)
FILES = [
    Attachment(file, ScriptedProjector(cells=3).lay_out(file), f"part[{index}]")
    for index, file in enumerate(MediaFile.of("image", data) for data in (b"a", b"b"))
]
FIRST, SECOND = (file.layout.tokens() for file in FILES)
IN_PARTS = (  # as SmolVLM's template, it finds no text in a string
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' }}{% endfor %}.{% endfor %}"
)


def prepared(template, content, vocabulary=VOCABULARY, files=FILES):
    request = ChatRequest([{"role": "user", "content": content}], files=files)
    return ChatModel(vocabulary, template).prepare(request)


def each_message(expression):
    return f"{{% for m in messages %}}{{{{ {expression} }}}}{{% endfor %}}"


def test_the_text_on_each_side_of_a_file_is_tokenised_alone():
    vocabulary = real_vocabulary("llama-spm")  # which begins each text with a space
    content = f"{file_mark(1)}{file_mark(0)}wor{file_mark(2)}d"
    chat = prepared(each_message("m.content"), content, vocabulary, [*FILES, FILES[0]])
    before, after = vocabulary.tokenize("wor"), vocabulary.tokenize("d")
    assert chat.prompt == [vocabulary.bos, *SECOND, *FIRST, *before, *FIRST, *after]


def test_a_template_that_wants_parts_gets_one_text_as_from_llama_server():
    chat = prepared(IN_PARTS, f"{file_mark(0)}What?")
    assert chat.text == "user: <__media__>What?."
    assert chat.attachments == FILES[:1]


@pytest.mark.parametrize("expression", ["m.content | upper", "m", "m | tojson(ensure_ascii=true)"])
def test_a_file_passes_through_filters(expression):
    chat = prepared(each_message(expression), rf"<s>{file_mark(0)}\udb751\udb75")
    assert [token for token in chat.prompt if token < 0] == FIRST[1:-1]
    assert chat.prompt.count(VOCABULARY.bos) == 1


@pytest.mark.parametrize(
    ("expression", "words"), [("m.role", "leaves it out"), ("m.content * 2", "repeats it")]
)
def test_a_template_has_to_show_a_file_once(expression, words):
    with pytest.raises(ChatError, match=rf"Could not process image at part\[1\]: .* {words}"):
        prepared(each_message(expression), file_mark(1))


def test_a_mark_is_invalid_text_in_a_request_without_files():
    with pytest.raises(ChatError, match="not valid Unicode"):
        prepared(None, file_mark(0), files=())


@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "google-gemma-4-31B-it", "Mistral-Small-3.2-24B-Instruct-2506"]
)
def test_real_templates_show_a_users_file_and_a_tools(name):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": f"{file_mark(0)}Compare"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": file_mark(1), "tool_call_id": "1"},
    ]
    chat = ChatModel(VOCABULARY, real_template(name)).prepare(ChatRequest(messages, files=FILES))
    assert [token for token in chat.prompt if token < 0] == FIRST[1:-1] + SECOND[1:-1]
