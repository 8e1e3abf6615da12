"""/embedding, which takes what /v1/embeddings does and answers with a bare list."""

from caravan.server.dialects.openai.embeddings import EmbeddingsFormatter
from caravan.server.generation.choice import Update


class LlamaEmbeddingFormatter(EmbeddingsFormatter):
    def whole(self, updates: list[Update]) -> object:
        """Each input has a list of vectors, of which pooling leaves one."""
        return ({"index": i, "embedding": [e]} for i, e in enumerate(self.embeddings(updates)))
