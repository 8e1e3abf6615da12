"""llama.cpp as one stage of a line: hidden states go in, and hidden states or logits come out."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from caravan.cluster.backend import BatchEntry, Hidden, Logits
from caravan.cluster.specs import EngineSpec
from caravan.llama.architectures import embedding_scale, scales_queries_by_width
from caravan.llama.backend import LlamaBackend
from caravan.llama.compatibility import head_size
from caravan.llama.errors import DecodeError, LoadError, OptionError
from caravan.llama.gguf_file import read_gguf
from caravan.llama.graph_edits import GraphEdit, GraphEditor, ReplaceScale, SkipOutputNorm
from caravan.llama.library import lib
from caravan.llama.row_batch import RowBatch, rows_of
from caravan.llama.slice_info import slice_info
from caravan.llama.token_embeddings import TokenEmbeddings


class SliceBackend(LlamaBackend):
    """A `Slice`, or a `LastSlice` if its file ends with the model's last layer."""

    _takes_slice = True

    def __init__(self, spec: EngineSpec) -> None:
        path = Path(spec.path)
        if (info := slice_info(read_gguf(path).metadata)) is None:
            raise LoadError(f"{path.name} is a whole model, and not a slice of one")
        if spec.adapters:
            raise OptionError("a model in stages takes no adapters")
        super().__init__(spec)
        self.info, model = info, self.model
        fingerprint = f"{self.limits.fingerprint} {info.label}"
        self.limits = replace(self.limits, weights=info.model, fingerprint=fingerprint)
        self._editor = GraphEditor(self.context.pointer, self._graph_edits())
        if info.is_last:
            scale = embedding_scale(model.architecture, model.n_embd)
            self._embeddings = TokenEmbeddings(path, scale)
        else:
            context, as_embeddings = self.context, self.context.options.embeddings
            self._rows = RowBatch(context.n_batch, model.n_embd, outputs=as_embeddings)
            self._read_output = context.embedding_rows if as_embeddings else context.hidden_rows
            if not as_embeddings:
                lib.llama_set_embeddings_nextn(context.pointer, True, False)

    def look_up(self, entries: list[BatchEntry]) -> Hidden:
        if piece := entries[0].media:
            return rows_of(piece, entries[0].n_tokens)
        return self._embeddings.look_up([token for e in entries for token in e.input_tokens])

    def forward(self, entries: list[BatchEntry], hidden: Hidden) -> Hidden:
        if piece := entries[0].media:
            return self._decode_media(entries[0], piece, hidden)
        if self._positions:
            entries = list(map(self._in_positions, entries))
        self._rows.set_text(entries, hidden)
        output = self._decode_rows()
        self._sequences.decoded(entries)
        return output

    def _decode_rows(self) -> Logits:
        output = super()._decode_rows()
        if not self.info.is_last:
            output = self._read_output(self._rows.n_tokens, self.model.n_embd)
        if not all(edit.was_made for edit in self._editor.edits):
            raise DecodeError("this build of llama.cpp makes a graph that cannot run as a slice")
        return output

    def _graph_edits(self) -> list[GraphEdit]:
        model, info = self.model, self.info
        edits: list[GraphEdit] = [] if info.is_last else [SkipOutputNorm(len(info.layers))]
        if scales_queries_by_width(model.architecture, info.model_layers):
            share = model.n_embd // model._number("attention.head_count")
            sizes = np.array([head_size(model, "key_length"), share], np.float32)
            if len(info.layers) < info.model_layers:
                edits.append(ReplaceScale(*(1 / np.sqrt(sizes)).tolist()))
        return edits
