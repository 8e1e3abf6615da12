"""llama-server's own /completion and /infill."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

from msgspec import Meta, structs

from caravan.server.dialects import llama_fields
from caravan.server.dialects.fields import Amount, Choices, TopLogprobs
from caravan.server.dialects.logprobs import chat_logprobs
from caravan.server.dialects.parts import FileFinder
from caravan.server.dialects.raw_prompts import Prompts, split_prompts
from caravan.server.dialects.structured_output import ConstrainedBody
from caravan.server.errors import Json
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation, PromptProgress
from caravan.server.generation.infill import ExtraFile, fill_in_prompt
from caravan.server.generation.job import Job
from caravan.server.generation.lengths import refuse_huge
from caravan.server.generation.prompts import RawPrompt, encode_prompts
from caravan.server.generation.writers import Formatter, event
from caravan.server.models import ServedModel


class LlamaBody(ConstrainedBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = ConstrainedBody.refused | {
        "grammar_lazy": (False,),
    }

    n_predict: Amount | None = None
    max_tokens: Amount | None = None
    n: Choices = 1
    n_cmpl: Choices | None = None
    n_probs: TopLogprobs = 0
    n_indent: Annotated[int, Meta(ge=0)] = 0
    t_max_predict_ms: Amount = 0
    return_tokens: bool = False
    post_sampling_probs: bool = False
    timings_per_token: bool = False
    return_progress: bool = False
    response_fields: Annotated[list[str], Meta(max_length=64)] | None = None


class LlamaCompletionBody(LlamaBody, kw_only=True):
    prompt: Prompts


class InfillBody(LlamaBody, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Meta(max_length=1024)] | None = None
    prompt: str = ""  # the line so far, after the prefix


def read_prompts(body: LlamaCompletionBody, files: FileFinder) -> list[RawPrompt]:
    return split_prompts(body.prompt, "prompt", body.n_cmpl or body.n, files)


def plan_completion(body: LlamaCompletionBody, model: ServedModel, context_tokens: int) -> Job:
    prompts, files = read_prompts(body, FileFinder(model)), body.attachments
    encoded, _ = encode_prompts(model.vocabulary, prompts, context_tokens, "prompt", files=files)
    return replace(_job(body, model, encoded, "prompt"), attachments=files)


def plan_infill(body: InfillBody, model: ServedModel, context_tokens: int) -> Job:
    vocabulary, extra = model.vocabulary, body.input_extra or []
    texts = [body.input_prefix, body.prompt, body.input_suffix]
    texts += [(file.filename or "") + file.text for file in extra]
    refuse_huge(vocabulary, "".join(texts), context_tokens, "input_prefix")
    prefix = vocabulary.tokenize(body.input_prefix) + vocabulary.tokenize(body.prompt)
    prompt = fill_in_prompt(
        vocabulary, prefix, vocabulary.tokenize(body.input_suffix), "model", extra
    )
    return _job(body, model, [prompt], "input_prefix")


def _job(body: LlamaBody, model: ServedModel, prompts: list[list[int]], field: str) -> Job:
    by_lines = body.n_indent > 0 or body.t_max_predict_ms > 0
    settings = body.settings(model)
    if body.post_sampling_probs:
        settings.sampling = structs.replace(settings.sampling, post_sampling_probs=True)
    return Job(
        model=model,
        settings=settings,
        prompts=prompts,
        prompt_field=field,
        max_tokens=body.max_tokens if body.n_predict is None else body.n_predict,
        n=body.n_cmpl or body.n,
        logprobs=body.n_probs or None,
        reports_prefill=body.stream and body.return_progress,
        grammar=body.raw_grammar(model),
        new_cutoff=partial(LineCutoff, body.n_indent, body.t_max_predict_ms) if by_lines else None,
    )


class LineCutoff:
    """Ends an autocompletion at a line that leaves its block, or at a line's end when late."""

    def __init__(self, least_indent: int, patience_ms: int) -> None:
        self._least_indent = least_indent
        self._patience_s = patience_ms / 1000 if patience_ms > 0 else float("inf")
        self._deadline: float | None = None
        self._indent: int | None = None  # None once the line has text

    def __call__(self, text: str) -> int | None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._patience_s
        for i, character in enumerate(text):
            if character == "\n":
                if time.monotonic() > self._deadline:
                    return i + 1
                self._indent = 0
            elif self._indent is None or character == "\r":
                continue
            elif character in " \t":
                self._indent += 1
            elif self._indent < self._least_indent:
                return i
            else:
                self._indent = None
        return None


class LlamaFormatter(Formatter):
    def __init__(self, generation: Generation, body: LlamaBody) -> None:
        super().__init__(generation)
        self._body = body

    def events(self, update: Update) -> bytes:
        data = b""
        if update.tokens or update.deltas:
            result = self._result(update, update.tokens)
            if self._body.timings_per_token:
                result["timings"] = llama_fields.timings(self.generation, update.choice)
            data = event(result)
        if update.choice.finish:
            data += event(self._final(Update(update.choice, [], [], [])))
        return data

    def progress(self, progress: PromptProgress) -> bytes:
        fields = {"prompt_progress": llama_fields.prompt_progress(self.generation, progress)}
        return event(self._result(Update(progress.choice, [], [], []), []) | fields)

    def whole(self, updates: list[Update]) -> object:
        return map(self._final, updates) if len(updates) > 1 else self._final(updates[0])

    def _result(self, update: Update, tokens: list[int]) -> Json:
        result = {
            "index": update.choice.index,
            "content": update.text,
            "tokens": tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": len(update.choice.tokens),
            "tokens_evaluated": len(update.choice.sequence.prompt),
        }
        if update.scored:
            entries = chat_logprobs(self.generation.job.model, update.scored)
            as_probs = self._body.post_sampling_probs
            result["completion_probabilities"] = list(map(_prob, entries)) if as_probs else entries
        return result

    def _final(self, update: Update) -> Json:
        result = self._result(update, update.tokens if self._body.return_tokens else [])
        result |= llama_fields.ending(self.generation, update.choice)
        if not self._body.response_fields:
            return result
        for section in ("timings", "generation_settings"):
            result |= {f"{section}/{name}": value for name, value in result[section].items()}
        return {name: result[name] for name in self._body.response_fields if name in result}


def _prob(entry: Json) -> Json:
    """A token's entry with probabilities, in place of their logarithms."""
    entry["prob"] = math.exp(entry.pop("logprob"))
    if "top_logprobs" in entry:
        entry["top_probs"] = list(map(_prob, entry.pop("top_logprobs")))
    return entry
