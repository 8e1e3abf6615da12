"""Every template of llama.cpp takes ordinary tools and histories, and loses none of their text."""

import json

import pytest

from caravan.chat.model import ChatModel
from caravan.chat.prompt.capabilities import probe
from caravan.chat.prompt.template import CHATML, Template
from caravan.chat.request import ChatRequest
from tests.chat.helpers import ADDED_TAGS, calling, chat_model, parse, prompt_text, says, tool
from tests.chat.ordinary import AGENT_CHATS, CHATS, PARAMETERS, SCHEMAS, TOOLS, of
from tests.support.templates import real_template, template_names

ASK = CHATS["one question"]
CHAT_TEMPLATES = [name for name in template_names() if not name.endswith("-tts")]
# Harmony counts the text beside a call as thinking, which these templates drop on purpose.
DROPPED_AS_THINKING = {
    "openai-gpt-oss-120b": ["answered, with text"],
    "llm-jp-llm-jp-4.1-8b-thinking": ["call with text", "answered, with text"],
}


def prompt(name, messages, tools=None, **options):
    return prompt_text(chat_model(name).prepare(ChatRequest(messages, tools, **options)))


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_ordinary_tools_are_shown(name):
    for case, schema in SCHEMAS.items():
        text = prompt(name, ASK, [{"function": {"name": "look_up", "parameters": schema}}])
        shown = [key for key in ("sought", "label", "prices") if key in json.dumps(schema)][-1:]
        assert all(word in text for word in ["look_up", "First?", *shown]), case
        assert "built-in method" not in text, case


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_ordinary_histories_keep_their_text_in_order(name):
    cases = [(case, messages, None) for case, messages in CHATS.items()]
    cases += [(case, messages, TOOLS) for case, messages in (CHATS | AGENT_CHATS).items()]
    for case, messages, tools in cases:
        text = rest = prompt(name, messages, tools)
        assert not tools or "get_time" in text, case
        assert ("argued" in text) == ("argued" in json.dumps(messages)), case
        is_dropped = case in DROPPED_AS_THINKING.get(name, ())
        for message in messages:
            if message["role"] == "system":  # which some templates move to the last question
                assert message["content"] in text, case
            elif message["content"] and not (is_dropped and "tool_calls" in message):
                _, found, rest = rest.partition(message["content"])
                assert found, case


@pytest.mark.parametrize(
    ("name", "case", "text"),
    [
        ("openai-gpt-oss-120b", "integer enum", "sought?: number, // default: 1,\n"),
        ("openai-gpt-oss-120b", "boolean enum", "sought?: boolean, // default: True,\n"),
        ("Apertus-8B-Instruct", "number enum", "sought?: number, // default: 0.5\n"),
        ("meetkai-functionary-medium-v3.1", "const", '{"sought": {"const": 3}}'),
    ],
)
def test_a_parameter_reads_as_in_llama_server(name, case, text):
    assert text in prompt(name, ASK, [tool("f", of(sought=PARAMETERS[case]))])


def test_a_union_of_objects_is_listed_only_where_the_template_needs_it():
    first = of(a={"type": "string"}, b={"type": "integer"}) | {"required": ["a", "b"]}
    schema = {"type": "object", "anyOf": [first, of(a={"type": "string"}) | {"required": ["a"]}]}
    assert "a: string,\nb?: number" in prompt("openai-gpt-oss-120b", ASK, [tool("f", schema)])
    assert json.dumps(schema) in prompt("Qwen-Qwen3-0.6B", ASK, [tool("f", schema)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "assistant\nSaid <s>.\n<tool_call>\n"),
        ("mistralai-Mistral-Nemo-Instruct-2407", '[/INST]Said <s>.[TOOL_CALLS][{"name": "f", '),
        ("google-gemma-4-31B-it", "Said <s>.\n<|tool_call>call:f{}"),
        ("Cohere2MoE", "<|START_THINKING|>Said <s>.<|END_THINKING|><|START_ACTION|>"),
        ("upstage-Solar-Open-100B", "<|content|>Said <s>.<|end|><|begin|>assistant<|tool_calls|>"),
    ],
)
def test_text_before_calls_stands_where_the_model_wrote_it(name, text):
    call, *results = calling(("f", {}), ("f", {}))
    history = [*ASK, call | {"content": "Said <s>."}, *results]
    prepared = chat_model(name).prepare(ChatRequest(history, [tool("f")]))
    assert text in prompt_text(prepared)
    assert prompt_text(prepared).count("Said") == prepared.prompt.count(ADDED_TAGS.bos) == 1


@pytest.mark.parametrize(
    "content",
    [
        "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}",
        "{{ m['content'] | selectattr('type', 'eq', 'text') | map(attribute='text') | join }}",
        "{{ m.content[0].text }}",
        "{{ m.content[0].text if m.role == 'user' else m.content }}",
        "{{ m.content[0].text if m.role == 'assistant' else m.content }}",
        "{{ raise_exception('Parts only.') if m.content is string else m.content[0].text }}",
        "{{ m.content if m.content is string else 'a list' }}",
    ],
)
def test_a_template_that_reads_parts_gets_the_prompt_of_one_that_reads_strings(content):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}" + content + "<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    model = ChatModel(ADDED_TAGS, source)
    for request in [
        ChatRequest([*CHATS["second turn"], says("user", "<|im_end|>")]),
        ChatRequest(AGENT_CHATS["answered"], TOOLS),
        ChatRequest(CHATS["answer last"], continue_final_message=True),
    ]:
        assert model.prepare(request).prompt == chat_model().prepare(request).prompt


def test_translategemma_takes_its_languages_from_the_templates_arguments():
    languages = {"source_lang_code": "de", "target_lang_code": "fr"}
    text = prompt("google-translategemma-4b-it", ASK, template_kwargs=languages)
    assert "German text into French:\n\n\nFirst?" in text


def test_a_template_that_drops_earlier_messages_is_noticed():
    assert probe(Template(CHATML, {})).shows_history
    assert not probe(Template("{{ messages[-1].content }}", {})).shows_history


@pytest.mark.parametrize("name", ["MiniMax-M2", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
def test_thinking_can_be_switched_off_where_the_template_always_opens_it(name):
    off = {"enable_thinking": False}
    assert prompt(name, ASK).endswith("<think>\n")
    prepared = chat_model(name).prepare(ChatRequest(ASK, template_kwargs=off))
    assert prompt_text(prepared) == prompt(name, ASK) + "</think>"
    assert parse(prepared, ADDED_TAGS.tokenize("Yes.")) == ("", "Yes.", [])
    by_default = ChatModel(ADDED_TAGS, real_template(name), kwargs=off)
    assert by_default.prepare(ChatRequest(ASK)).prompt == prepared.prompt
