"""A query and a document as the one prompt that a reranker scores."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from caravan.chat.tokenizer import PromptTokenizer
from caravan.llama.vocabulary import Vocabulary
from caravan.store.inspect import SECOND_SEGMENT_KEY

_PLACE = re.compile(r"\{(query|document)\}")


class PairEncoder:
    def __init__(self, vocabulary: Vocabulary, metadata: Mapping[str, str]) -> None:
        self._vocabulary = vocabulary
        self._document_offset = int(metadata.get(SECOND_SEGMENT_KEY, 0))
        self._template = metadata.get("tokenizer.chat_template.rerank", "")
        self._tokenizer = PromptTokenizer(vocabulary, self._template) if self._template else None
        frame = vocabulary.tokenize("", add_special=True)
        self._before, self._after = frame[: vocabulary.adds_bos], frame[vocabulary.adds_bos :]
        # BERT closes each text with its separator; RoBERTa's family puts one more between them.
        doubled = metadata.get("tokenizer.ggml.add_sep_token") == "true"
        doubled = doubled and metadata.get("tokenizer.ggml.model") != "bert"
        separator = [vocabulary.sep] if doubled and vocabulary.sep is not None else []
        self._between = self._after + separator

    def encoder(self, query: str) -> Callable[[str], list[int]]:
        """A function from a document to the prompt that pairs it with `query`."""
        if self._tokenizer:
            return partial(self._filled, self._tokenizer, query)
        tokenize = self._vocabulary.tokenize
        start = [*self._before, *tokenize(query), *self._between]
        return lambda text: (
            start + [t + self._document_offset for t in tokenize(text) + self._after]
        )

    def _filled(self, tokenizer: PromptTokenizer, query: str, document: str) -> list[int]:
        texts = tokenizer.protect({"query": query, "document": document}, "documents")
        return tokenizer.tokenize(_PLACE.sub(lambda place: texts[place[1]], self._template))
