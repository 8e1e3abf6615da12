"""A small vocabulary, and ways to play the model's part against a prepared chat."""

import json
import re
from functools import cache

import numpy as np

from caravan.chat.model import ChatModel
from caravan.chat.output.parser import CallArguments, CallStart, Content, Reasoning
from caravan.llama.grammar import GrammarCompiler
from tests.support.templates import real_template

ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>"]
TURNS = ["<s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "[INST]", "[/INST]"]
# Each of these is a control token in some GGUF files and an ordinary added token in others.
TAGS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
]
WORDS = ['{"', '":', ' "', '",', '"}', "}}", ">\n", "\n\n", "name", "</parameter>", "\n</", "},"]


class SmallVocabulary:
    """Bytes, a few words that straddle JSON's seams, and the formats' tags. Longest match wins."""

    adds_bos = True
    adds_space_prefix = False

    def __init__(self, tags_are_control, tags=TAGS):
        texts = list(dict.fromkeys([*ENDS, *TURNS, *tags, *WORDS]))
        self._pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in texts]
        self._ids = {piece: token for token, piece in enumerate(self._pieces)}
        controls = ENDS + TURNS + (tags if tags_are_control else [])
        self.special_tokens = {text: self._ids[text.encode()] for text in controls}
        self.end_tokens = frozenset(self.special_tokens[text] for text in ENDS)
        self.bos, self.eos = self.special_tokens["<s>"], self.special_tokens["</s>"]
        self.size = len(self._pieces)
        plain = [text for text in texts if text not in controls]
        self._patterns = {False: _longest_of(plain), True: _longest_of(texts)}
        self._controls = re.compile(f"({'|'.join(map(re.escape, controls))})")

    def tokenize(self, text, *, parse_special=False):
        parts = self._controls.split(text) if parse_special else [text]
        pattern = self._patterns[parse_special]
        return [self._ids[piece] for part in parts for piece in pattern.findall(part.encode())]

    def piece(self, token, *, special=False):
        return self._pieces[token] if special or token not in self.special_tokens.values() else b""

    def detokenize(self, tokens, *, special=False):
        return b"".join(self.piece(token, special=special) for token in tokens).decode()


def _longest_of(texts):
    options = [re.escape(text.encode()) for text in sorted(texts, key=len, reverse=True)]
    return re.compile(b"|".join([*options, b"."]), re.DOTALL)


ADDED_TAGS = SmallVocabulary(tags_are_control=False)
CONTROL_TAGS = SmallVocabulary(tags_are_control=True)

compiler_of = cache(GrammarCompiler)


@cache
def chat_model(template_name=None, vocabulary=ADDED_TAGS):
    return ChatModel(vocabulary, template_name and real_template(template_name))


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, parameters=None, **more):
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters, **more}
    return {"type": "function", "function": function}


def calling(*calls, **more):
    """An assistant message with these (name, arguments) calls, then their results."""
    made = [
        {"id": f"call_{i}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for i, (n, a) in enumerate(calls)
    ]
    results = [says("tool", f"result of {c['id']}", tool_call_id=c["id"]) for c in made]
    return [says("assistant", None, tool_calls=made, **more), *results]


def prompt_text(prepared, vocabulary=ADDED_TAGS):
    return vocabulary.detokenize(prepared.prompt, special=True)


def decoded(prepared, tokens, vocabulary):
    """The text that the API gives the parser."""
    pieces = [vocabulary.piece(token, special=token in prepared.visible_tokens) for token in tokens]
    return b"".join(pieces).decode()


def parse(prepared, tokens, vocabulary=ADDED_TAGS):
    """(reasoning, content, calls) of a reply that arrives a character at a time."""
    return parse_chunks(prepared, decoded(prepared, tokens, vocabulary))


def parse_chunks(prepared, chunks):
    parser = prepared.new_parser()
    deltas = [delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish()

    def text(kind, index=None):
        chosen = (d for d in deltas if isinstance(d, kind) and getattr(d, "index", None) == index)
        return "".join(delta.text for delta in chosen)

    starts = [delta for delta in deltas if isinstance(delta, CallStart)]
    calls = [(start.name, json.loads(text(CallArguments, start.index))) for start in starts]
    return text(Reasoning), text(Content), calls


def allows(grammar, text, vocabulary=ADDED_TAGS):
    """Whether the grammar accepts this text as a whole reply."""
    tokens = [*vocabulary.tokenize(text, parse_special=True), min(vocabulary.end_tokens)]
    return compiler_of(vocabulary).compile(grammar).accepts(tokens) == len(tokens)


def babble(grammar, seed, vocabulary=ADDED_TAGS, max_tokens=1500):
    """The tokens of a random model held to the grammar, or None if it does not finish."""
    random = np.random.default_rng(seed)
    state = compiler_of(vocabulary).compile(grammar)
    bias = np.zeros(vocabulary.size, np.float32)
    bias[256:] = 2.5  # tags and closing words, so that it ends, and tries tags inside strings
    bias[list(b'"]},\n')] = 2.5
    tokens = []
    while not state.done:
        if len(tokens) > max_tokens:
            return None
        logits = bias + random.gumbel(size=vocabulary.size).astype(np.float32)
        state.mask(logits)
        for token in state.forced() or [int(logits.argmax())]:
            state.advance(token)
            tokens.append(token)
    return [token for token in tokens if token not in vocabulary.end_tokens]
