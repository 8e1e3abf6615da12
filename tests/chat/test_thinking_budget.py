import numpy as np
import pytest

from caravan.chat.request import ChatRequest, Constraint
from tests.chat.helpers import ADDED_TAGS, allows, chat_model, compiler_of, parse
from tests.chat.test_tool_formats import ASK, GET, TOOLS, both_vocabularies, models_turn

# What each model writes before its thinking, and between that and its answer.
THINKERS = {
    "Qwen-Qwen3-0.6B": ("<think>", "</think>\n\n"),
    "Qwen3.5-4B": ("", "</think>\n\n"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]"),
    "google-gemma-4-31B-it": ("<|channel>thought", "<channel|>"),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
every_thinker = pytest.mark.parametrize("template", THINKERS)


def prepared_with(budget, template, vocabulary=ADDED_TAGS, **fields):
    kwargs = {"enable_thinking": True}
    request = ChatRequest(ASK, template_kwargs=kwargs, thinking_budget_tokens=budget, **fields)
    return chat_model(template, vocabulary).prepare(request)


def follow(grammar, wishes, vocabulary):
    """The tokens of a model that writes each text in turn, until the grammar forbids the rest."""
    state, tokens = compiler_of(vocabulary).compile(grammar), []
    for wish in wishes:
        for token in vocabulary.tokenize(wish, parse_special=True):
            logits = np.zeros(vocabulary.size, np.float32)
            state.mask(logits)
            if logits[token] < 0:
                break
            state.advance(token)
            tokens.append(token)
    assert state.accepts([vocabulary.eos])
    return tokens


@every_thinker
@both_vocabularies
@pytest.mark.parametrize("budget", [0, 1, 5])
def test_thinking_is_closed_at_the_budget_and_the_answer_follows(template, vocabulary, budget):
    opening, closing = THINKERS[template]
    prepared = prepared_with(budget, template, vocabulary)
    tokens = follow(prepared.grammar, [opening, "abcdefghij", closing, "So it is."], vocabulary)
    assert parse(prepared, tokens, vocabulary) == ("abcde"[:budget], "So it is.", [])


@every_thinker
@both_vocabularies
@pytest.mark.parametrize("thought", ["", "a", "abc", "abcde"])
def test_thinking_may_end_sooner(template, vocabulary, thought):
    opening, closing = THINKERS[template]
    prepared = prepared_with(5, template, vocabulary)
    tokens = follow(prepared.grammar, [opening, thought, closing, "So it is."], vocabulary)
    assert parse(prepared, tokens, vocabulary) == (thought, "So it is.", [])


@every_thinker
@both_vocabularies
@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (1, "a"), (20, "ab"), (5, "abcde")])
def test_a_message_ends_only_thinking_that_used_up_its_budget(
    template, vocabulary, budget, thought
):
    opening, closing = THINKERS[template]
    prepared = prepared_with(budget, template, vocabulary, thinking_budget_message="—Enough.")
    message = "—Enough." * (len(thought) == budget)
    # The model first tries to close at once, which it may only while it has tokens left.
    wishes = [opening, thought, *([closing, message] if message else []), closing, "So it is."]
    tokens = follow(prepared.grammar, wishes, vocabulary)
    assert parse(prepared, tokens, vocabulary) == (thought + message, "So it is.", [])


def test_blanks_before_the_tag_do_not_lift_the_budget():
    prepared = prepared_with(3, "Qwen-Qwen3-0.6B")
    tokens = follow(prepared.grammar, ["\n<think>", "abcdef", "</think>\n\nSo."], ADDED_TAGS)
    assert parse(prepared, tokens) == ("abc", "So.", [])
    assert allows(prepared.grammar, "No thinking, and a reply of any length.")


def test_the_budget_may_run_out_inside_a_character():
    grammar = prepared_with(2, "Qwen3.5-4B").grammar
    tokens = follow(grammar, ["a€", "</think>\n\nSo."], ADDED_TAGS)
    assert b"".join(map(ADDED_TAGS.piece, tokens)) == b"a\xe2</think>\n\nSo."


@every_thinker
@both_vocabularies
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_can_follow(template, vocabulary, choice):
    opening, closing = THINKERS[template]
    calls = [GET if choice == "required" else ("get", {"days": 3, "unlisted": "any"})]
    turn = models_turn(chat_model(template, vocabulary), vocabulary, calls)
    prepared = prepared_with(3, template, vocabulary, tools=TOOLS, tool_choice=choice)
    wishes = [opening, "abcdef", closing.partition("<|channel|>")[0], turn]
    tokens = follow(prepared.grammar, wishes, vocabulary)
    assert parse(prepared, tokens, vocabulary) == ("abc", "", calls)


def test_a_constrained_answer_can_follow():
    prepared = prepared_with(3, "Qwen-Qwen3-0.6B", constraint=Constraint("json_object", None, "f"))
    wishes = ["<think>abcdef", "</think>\n\n", "Prose", '{"a": 1}']
    assert parse(prepared, follow(prepared.grammar, wishes, ADDED_TAGS)) == ("abc", '{"a": 1}', [])


def test_a_model_that_does_not_think_needs_no_grammar():
    assert prepared_with(3, "Qwen-Qwen2.5-7B-Instruct").grammar is None
