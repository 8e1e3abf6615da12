"""The second text of a pair, for BERT rerankers.

BERT adds one of two segment embeddings to each token, to tell the query from the document, and
llama.cpp always adds the first. A converted reranker therefore holds its token embeddings twice,
the second copy moved by the difference between the segments, and a document uses that copy.
"""

from collections.abc import Iterable, Mapping

SECOND_SEGMENT_KEY = "caravan.second_segment_offset"


def second_segment(tokens: Iterable[int], metadata: Mapping[str, str]) -> list[int]:
    """The ids for a document and the separator after it; unchanged for any other kind of model."""
    offset = int(metadata.get(SECOND_SEGMENT_KEY, 0))
    return [token + offset for token in tokens]
