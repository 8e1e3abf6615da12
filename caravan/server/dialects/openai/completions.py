"""/v1/completions"""

from typing import Any, ClassVar

from caravan.server.dialects.fields import TopLogprobs
from caravan.server.dialects.logprobs import completion_logprobs, prompt_logprobs
from caravan.server.dialects.openai.common import OpenAIBody, OpenAIFormatter
from caravan.server.dialects.parts import FileFinder
from caravan.server.dialects.raw_prompts import Prompts, split_prompts
from caravan.server.errors import ApiError, Json
from caravan.server.generation.choice import Choice, Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.infill import around_suffix
from caravan.server.generation.job import Job
from caravan.server.generation.prompts import RawPrompt, encode_prompts
from caravan.server.generation.truncation import Truncation, prompt_budget
from caravan.server.models import ServedModel

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(OpenAIBody, kw_only=True):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = OpenAIBody.refused | {
        "add_special_tokens": (True,),
    }

    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: TopLogprobs | None = None


def read_prompts(body: CompletionBody, files: FileFinder) -> list[RawPrompt]:
    if body.suffix and body.prompt == "":  # a cursor at the top of a file
        return [""]
    prompts = split_prompts(body.prompt, "prompt", body.n, files)
    text_only = {"echo": body.echo, "suffix": body.suffix, "truncate_prompt_tokens": body.truncates}
    for name, given in text_only.items():
        if given and files.sources:
            raise ApiError("cannot be combined with an image or a sound", name)
    return prompts


def plan(body: CompletionBody, model: ServedModel, context_tokens: int) -> Job:
    max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    cut_to, raw = body.truncate_prompt_tokens, read_prompts(body, FileFinder(model))
    if body.suffix:
        for name, given in (("echo", body.echo), ("truncate_prompt_tokens", cut_to is not None)):
            if given:
                raise ApiError("cannot be combined with suffix", name)
        prompts = around_suffix(model.vocabulary, raw, body.suffix, context_tokens)
        truncation = Truncation()
    else:
        prompts, truncation = encode_prompts(
            model.vocabulary,
            raw,
            context_tokens,
            "prompt",
            None if cut_to is None else prompt_budget(context_tokens, max_tokens, cut_to),
            body.attachments,
        )
    return Job(
        model=model,
        settings=body.settings(model),
        prompts=prompts,
        prompt_field="prompt",
        max_tokens=max_tokens,
        n=body.n,
        logprobs=body.logprobs,
        prompt_logprobs=body.echo and body.logprobs is not None,
        grammar=body.raw_grammar(model),
        attachments=body.attachments,
        prediction=body.predicted_tokens(model, context_tokens),
        reports_prefill=body.stream and body.return_progress,
        truncation=truncation,
    )


class CompletionFormatter(OpenAIFormatter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    empty_choice: ClassVar[Json] = {"text": "", "logprobs": None}

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body)
        job, cut = generation.job, set(generation.job.truncation.prompts)
        echoed = read_prompts(body, FileFinder(job.model)) if body.echo else []
        self._echoes = [
            given if isinstance(given, str) and i not in cut else job.model.text_of(job.prompts[i])
            for i, given in enumerate(echoed)
        ]
        self._not_echoed = {choice.index for choice in generation.choices if self._echoes}
        self._last_scored: tuple[Choice, Json] | None = None

    def is_large(self, update: Update) -> bool:
        return self.generation.job.prompt_logprobs and update.choice.index in self._not_echoed

    def events(self, update: Update) -> bytes:
        if update.deltas or update.scored or update.choice.finish:
            beside = self.beside(update.choice, bool(update.choice.finish))
            return self.chunk(self._choice(update), beside)
        return b""

    def whole(self, updates: list[Update]) -> Json:
        return self.document(map(self._choice, updates))

    def _choice(self, update: Update) -> Json:
        choice, text, logprobs = update.choice, update.text, None
        echo = self._echoes[choice.index // self.generation.job.n] if self._echoes else ""
        if self.generation.job.logprobs is not None:
            logprobs = completion_logprobs(self.generation.job.model, update.scored, len(echo))
        if choice.index in self._not_echoed:
            self._not_echoed.remove(choice.index)
            text = echo + text
            logprobs = logprobs and self._after_prompt(choice, logprobs)
        return {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish,
        }

    def _after_prompt(self, choice: Choice, logprobs: Json) -> Json:
        job = self.generation.job
        scorer = self.generation.choices[choice.index - choice.index % job.n]
        if self._last_scored is None or self._last_scored[0] is not scorer:
            found = prompt_logprobs(job.model, scorer.sequence.prompt, scorer.prompt_logprobs)
            self._last_scored = scorer, found
        before = self._last_scored[1]
        return {name: before[name] + values for name, values in logprobs.items()}
