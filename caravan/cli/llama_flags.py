"""The `llama-server` flags that `caravan serve` takes beside its own, and those that it refuses.

All but `--lora` stay out of `--help`; docs/migrating.md lists them.
"""

import argparse
import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

from caravan.errors import UserError

_ALL_LAYERS = 512  # the most that llama.cpp loads
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_ON, _OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")


def _switch(text: str) -> bool | None:
    if (word := text.lower()) not in (*_ON, *_OFF, "auto", "-1"):
        raise ValueError
    return True if word in _ON else False if word in _OFF else None


def _flash_attention(text: str) -> str:
    return {True: "enabled", False: "disabled", None: "auto"}[_switch(text)]


def _layers(text: str) -> int | None:
    return None if text == "auto" else -1 if text == "all" else int(text)


def _shares(text: str) -> list[float]:
    return [float(share) for share in re.split("[,/]+", text)]


def _object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError
    return value


def _inverse(text: str) -> float:
    return 1 / float(text)


def _names(text: str) -> list[str]:
    return [name for name in text.split(";") if name]


def _breaker(text: str) -> list[str]:
    """A shell leaves `\\n` as two characters, and llama-server reads it as an escape."""
    return [] if text == "none" else [re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), text)]


_WANTED: dict[Callable[[str], Any], str] = {
    int: "a whole number",
    _switch: "on, off or auto",
    _flash_attention: "on, off or auto",
    _layers: "a whole number, auto or all",
    _shares: "numbers such as 3,1",
    _object: "a JSON object",
    _inverse: "a number above 0",
}

# More spellings of the command's own flags.
SPELLINGS = {
    "-hf -hfr --hf-repo": "model",
    "--spec-draft-model -hfd -hfrd --spec-draft-hf --hf-repo-draft": "draft.model",
    "--gpu-layers": "n_gpu_layers",
    "--spec-draft-n-max": "speculation",
    "-n --predict --n-predict": "max_tokens",
}
# The model's setting that each fills, and what reads its value. Text is left for the config.
VALUES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "-b --batch-size": ("context.n_batch", int),
    "-ub --ubatch-size": ("context.n_ubatch", int),
    "-tb --threads-batch": ("context.n_threads_batch", int),
    "-fa --flash-attn": ("context.flash_attn", _flash_attention),
    "-ctk --cache-type-k": ("context.type_k", str),
    "-ctv --cache-type-v": ("context.type_v", str),
    "-cram --cache-ram": ("ram_cache_mb", int),
    "-sm --split-mode": ("split_mode", str),
    "-ts --tensor-split": ("tensor_split", _shares),
    "-ncmoe --n-cpu-moe": ("n_cpu_moe", int),
    "--pooling": ("context.pooling_type", str),
    "--rope-scaling": ("context.rope_scaling_type", str),
    "--rope-scale": ("context.rope_freq_scale", _inverse),
    "--rope-freq-base": ("context.rope_freq_base", str),
    "--rope-freq-scale": ("context.rope_freq_scale", str),
    "--yarn-orig-ctx": ("context.yarn_orig_ctx", int),
    "--yarn-ext-factor": ("context.yarn_ext_factor", str),
    "--yarn-attn-factor": ("context.yarn_attn_factor", str),
    "--yarn-beta-fast": ("context.yarn_beta_fast", str),
    "--yarn-beta-slow": ("context.yarn_beta_slow", str),
    "--temp --temperature": ("sampling.temperature", str),
    "--top-k": ("sampling.top_k", int),
    "--top-p": ("sampling.top_p", str),
    "--min-p": ("sampling.min_p", str),
    "--repeat-penalty": ("sampling.repeat_penalty", str),
    "--presence-penalty": ("sampling.presence_penalty", str),
    "--frequency-penalty": ("sampling.frequency_penalty", str),
    "--repeat-last-n": ("sampling.repeat_last_n", int),
    "--typical --typical-p": ("sampling.typical_p", str),
    "--top-nsigma --top-n-sigma": ("sampling.top_n_sigma", str),
    "--xtc-probability": ("sampling.xtc_probability", str),
    "--xtc-threshold": ("sampling.xtc_threshold", str),
    "--dynatemp-range": ("sampling.dynatemp_range", str),
    "--dynatemp-exp": ("sampling.dynatemp_exponent", str),
    "--dry-multiplier": ("sampling.dry_multiplier", str),
    "--dry-base": ("sampling.dry_base", str),
    "--dry-allowed-length": ("sampling.dry_allowed_length", int),
    "--dry-penalty-last-n": ("sampling.dry_penalty_last_n", int),
    "--dry-sequence-breaker": ("sampling.dry_sequence_breakers", _breaker),
    "--samplers": ("sampling.samplers", _names),
    "--sampler-seq --sampling-seq": ("sampling.samplers", str),
    "--chat-template-kwargs": ("chat_template_kwargs", _object),
    "-rea --reasoning": ("chat_template_kwargs.enable_thinking", _switch),
    "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft": (
        "draft.n_gpu_layers",
        _layers,
    ),
    "-td --spec-draft-threads --threads-draft": ("draft.threads", int),
    "-ctkd --spec-draft-type-k --cache-type-k-draft": ("draft.context.type_k", str),
    "-ctvd --spec-draft-type-v --cache-type-v-draft": ("draft.context.type_v", str),
}
SWITCHES: dict[str, tuple[str, object]] = {
    "--embedding --embeddings": ("context.embeddings", True),
    "--rerank --reranking": ("task", "rerank"),
    "-cmoe --cpu-moe": ("n_cpu_moe", _ALL_LAYERS),
    "-nkvo --no-kv-offload": ("context.offload_kqv", False),
    "--no-op-offload": ("context.op_offload", False),
    "--swa-full": ("context.swa_full", True),
    "--no-mmproj-offload": ("encoder.gpus", 0),
}
# Each adds to the model's `adapters`: how its value is written, and its help.
ADAPTER_FLAGS = {
    "--lora": ("[NAME=]PATH", "a LoRA adapter to serve as NAME: a GGUF, PEFT folder or org/repo"),
    "--lora-scaled": ("[NAME=]PATH:SCALE", argparse.SUPPRESS),
}
# They ask for what Caravan always does.
ALWAYS = (
    "--jinja -cb --cont-batching -kvu --kv-unified --cache-prompt --no-context-shift --metrics"
    " --mmproj-auto --mmproj-offload --ui --webui"
)
# argparse would read an unlisted `-mm` as `-m m`, so every short spelling of that kind is here.
REFUSED = {
    "-hff --hf-file": "name the quantisation, as in -hf org/repo:Q4_K_M",
    "-hft --hf-token": "set the variable HF_TOKEN",
    "-mu --model-url": "download the file, and give its path",
    "--models-preset": "list the models in a --config file",
    "-cl --cache-list": "run `caravan models`",
    "--list-devices": "run `caravan doctor`",
    "-dev --device -mg --main-gpu -devd --device-draft": (
        "choose GPUs with CUDA_VISIBLE_DEVICES, and give each target its share with --gpus"
    ),
    "-ot --override-tensor -otd -ncffn": "keep experts on the CPU with --n-cpu-moe",
    "--rpc": "use --cluster --stages N, and add machines with `caravan join`",
    "-lm --load-mode --mlock --no-mmap": "leave it out: llama.cpp chooses how to load the weights",
    "-C --cpu-mask -Cr --cpu-range -Cb -Crb -Cd -Crd -Cbd --numa": (
        "start Caravan under taskset or numactl"
    ),
    "-fit --fit -fitc -fitt": "leave it out: the KV cache fits the memory, or is --kv-cells",
    "--control-vector": "merge it into the weights, and serve the result",
    "--lora-init-without-apply": "leave it out: an adapter applies only when it is asked for",
    "-mmu --mmproj-url": "download the file, and give its path with --mmproj",
    "-mmdev --mmproj-device": "give the encoder its share of a GPU with --encoder-gpus",
    "--mtmd-batch-max-tokens": "leave it out: an encoder works on one chunk at a time",
    "--video-fps --video-timestamp-interval --video-ffmpeg-dir": "send frames as images",
    "--media-path": "send a file's contents, or a URL on a --media-host",
    "--chat-template": "put the Jinja template in a file, and give --chat-template-file",
    "--no-jinja": "leave it out: chats always use a Jinja template",
    "--reasoning-format": "leave it out: thoughts always go to reasoning_content",
    "--reasoning-budget": "send thinking.budget_tokens with each request, or give --reasoning off",
    "--reasoning-effort": "send reasoning_effort with each request",
    "-s --seed --ignore-eos -l --logit-bias": "send the field of that name with each request",
    "--grammar --grammar-file -j --json-schema -jf --json-schema-file": (
        "send grammar or response_format with each request"
    ),
    "--mirostat --adaptive-target": (
        "Caravan has no such sampler; use --min-p, --top-n-sigma or --dynatemp-range"
    ),
    "--context-shift --keep": "a sequence ends at --ctx-size; send truncate_prompt_tokens",
    "--cache-reuse -sps --slot-prompt-similarity --slots --slot-save-path -ctxcp -cms": (
        "leave it out: there are no slots, and cached prefixes are found by themselves"
    ),
    "--no-cache-prompt": "send cache_prompt: false with each request",
    "-no-kvu --no-kv-unified -nocb --no-cont-batching": (
        "leave it out, or run one sequence at a time with --parallel 1"
    ),
    "--spec-type --spec-draft-n-min --spec-draft-p-min --draft-max --draft-min --draft-p-min": (
        "leave it out: drafters and their lengths are chosen each step, unless --speculation is set"
    ),
    "-tbd -cmoed -ncmoed": "set it under draft in a --config file",
    "--ssl-key-file --ssl-cert-file --api-prefix": "put a reverse proxy in front",
    "-to --timeout": "set router.queue_timeout_s in a --config file",
    "-ag --agent -no-ag --tools": "run tools in the client; the API returns the model's calls",
    "-bs -bf -f -r -sp -nr -lv -lzm -lcs -lcd": "leave it out",
    "--threads-http --no-warmup --no-ui --no-webui": "leave it out",
}


class Refuse(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, _: Any, text: Any, flag: str | None = None
    ) -> None:
        parser.error(f"llama-server's {flag} is not supported: {self.const}")


class _Note(argparse.Action):
    """Keeps the spelling that was used, so that an error can name it."""

    def __call__(
        self, parser: argparse.ArgumentParser, arguments: Any, text: Any, flag: str | None = None
    ) -> None:
        setting, value = self.const
        if self.nargs != 0:
            try:
                value = value(text if isinstance(text, str) else "on")
            except (ValueError, ZeroDivisionError, RecursionError):
                parser.error(f"{flag}: should be {_WANTED[value]}, not {text!r}")
        if self.const[1] is _breaker and value:  # each adds to the others, until a "none"
            value = arguments.llama_flags.get(setting, (flag, []))[1] + value
        arguments.llama_flags = {**arguments.llama_flags, setting: (flag, value)}


class _AddAdapters(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, arguments: Any, text: Any, flag: str | None = None
    ) -> None:
        try:
            items = [text] if os.path.exists(text) else text.split(",")
            added = [_adapter(item, is_scaled=flag == "--lora-scaled") for item in items]
        except ValueError:
            parser.error(f"{flag}: should be {self.metavar}, not {text!r}")
        _, earlier = arguments.llama_flags.get("adapters", (flag, []))
        arguments.llama_flags = {**arguments.llama_flags, "adapters": (flag, earlier + added)}


def _adapter(text: str, is_scaled: bool) -> dict[str, Any]:
    """Without a name, an adapter has that of its file, folder or repository."""
    scale = "1"
    if is_scaled:
        text, _, scale = text.rpartition(":")
    name, is_named, source = text.partition("=")
    if not is_named or os.path.exists(text):
        source = text
        name = re.sub(r"(?i)\.gguf$", "", os.path.basename(os.path.abspath(source)))
    if not (name and source and math.isfinite(float(scale))):
        raise ValueError
    return {"name": name, "model": source, "scale": float(scale)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add(spellings: str, **options: Any) -> None:
        options.setdefault("dest", "llama_unused")
        parser.add_argument(*spellings.split(), help=argparse.SUPPRESS, **options)

    parser.set_defaults(llama_flags={})
    for spellings, setting in SPELLINGS.items():
        add(spellings, dest=setting)
    for spellings, meaning in VALUES.items():
        nargs = "?" if meaning[1] is _flash_attention else None  # it once took no value
        add(spellings, action=_Note, const=meaning, nargs=nargs)
    for spellings, switch in SWITCHES.items():
        add(spellings, action=_Note, const=switch, nargs=0)
    for flag, (value, description) in ADAPTER_FLAGS.items():
        parser.add_argument(
            flag, action=_AddAdapters, dest="llama_unused", metavar=value, help=description
        )
    add(ALWAYS, action="store_true")
    for spellings, advice in REFUSED.items():
        add(spellings, action=Refuse, nargs="?", const=advice)


def apply_flags(arguments: argparse.Namespace, settings: dict[str, Any]) -> dict[str, str]:
    """Fills the first model of `settings`. Returns the flag that gave each setting."""
    given: dict[str, tuple[str, object]] = arguments.llama_flags
    for setting, (flag, value) in sorted(given.items()):  # a section before what it holds
        section = settings["models"][0]
        *parents, name = setting.split(".")
        if arguments.config:
            raise UserError(f"{flag} does not go with --config: set {setting} in the file")
        if parents[:1] == ["draft"] and "draft" not in section:
            raise UserError(f"{flag} needs --draft")
        for parent in parents:
            section = section.setdefault(parent, {})
        if value is not None and section.setdefault(name, value) != value:
            raise UserError(f"{flag} contradicts another flag, which sets {setting}")
    return {setting: flag for setting, (flag, _) in given.items()}
