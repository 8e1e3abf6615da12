"""Translates a checkpoint's tokenizer into llama.cpp's terms."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from caravan.llama.word_pieces import SETTINGS_KEY, USUAL_SETTINGS
from caravan.store.convert.checkpoint import ConversionError, UnsupportedError, read_json
from caravan.store.convert.pretokenizers import pretokenizer_name, steps_of

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Qwen leaves markers such as <|fim_prefix|> unflagged, yet a user's text must not produce them.
_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_LOWEST_SCORE = -1e9
# llama.cpp's spelling, then that of transformers.
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unknown": "unk",
    "padding": "pad",
    "seperator": "sep",
    "mask": "mask",
}


@dataclass
class TokenTable:
    model: str
    pretokenizer: str = "default"
    tokens: dict[int, tuple[str, TokenType]] = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)
    merges: list[str] = field(default_factory=list)
    roles: dict[str, int] = field(default_factory=dict)
    flags: dict[str, bool] = field(default_factory=dict)
    word_piece_settings: dict[str, Any] = field(default_factory=dict)
    size: int = 0

    def describe(self, writer: GGUFWriter) -> None:
        ids = range(self.size)
        tokens = [self.tokens.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in ids]
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.pretokenizer)
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([int(kind) for _, kind in tokens])
        if self.model == "llama":
            writer.add_token_scores([self.scores.get(i, _LOWEST_SCORE) for i in ids])
        if self.merges:
            writer.add_token_merges(self.merges)
        for role, token in self.roles.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
        for flag, value in self.flags.items():
            writer.add_bool(f"tokenizer.ggml.{flag}", value)
        if self.word_piece_settings:
            writer.add_string(SETTINGS_KEY, json.dumps(self.word_piece_settings))


def read_vocabulary(folder: Path, config: dict[str, Any]) -> TokenTable:
    tokenizer = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json")
    settings |= {
        k: v for k, v in read_json(folder / "tokenizer_config.json").items() if v is not None
    }
    if tokenizer:
        vocabulary = _from_tokenizer_json(tokenizer)
    elif (folder / "tokenizer.model").exists():
        vocabulary = _from_sentencepiece(folder / "tokenizer.model", settings)
    else:
        raise ConversionError("it has neither tokenizer.json nor tokenizer.model")

    added = {i: {"content": text} for text, i in read_json(folder / "added_tokens.json").items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    for token_id, token in added.items():
        text = token["content"]
        if token.get("special") or token.get("control") or _MARKER.fullmatch(text):
            vocabulary.tokens[token_id] = (text, TokenType.CONTROL)
        else:
            vocabulary.tokens[token_id] = (text.replace(_SPACE, " "), TokenType.USER_DEFINED)

    vocabulary.size = config["vocab_size"]
    # Tokens added without resizing the model have no embedding, so cannot be used.
    if any(i >= vocabulary.size and i not in added for i in vocabulary.tokens):
        raise ConversionError(f"its tokenizer has more than the model's {vocabulary.size} tokens")
    _assign_roles(vocabulary, settings, [read_json(folder / "generation_config.json"), config])
    _read_framing(vocabulary, tokenizer)
    return vocabulary


def _from_tokenizer_json(tokenizer: dict[str, Any]) -> TokenTable:
    model = tokenizer["model"]
    # Early tokenizer.json files do not name their model's type.
    kind = model.get("type") or ("BPE" if "merges" in model else "WordPiece")
    if kind == "WordPiece":
        return _word_pieces(tokenizer)
    if kind != "BPE":
        raise UnsupportedError(f"it has a {kind} tokenizer")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if model.get("byte_fallback"):
        return _scored_pieces(tokenizer, merges)
    return TokenTable(
        "gpt2",
        pretokenizer_name(tokenizer),
        tokens={i: (text, TokenType.NORMAL) for text, i in model["vocab"].items()},
        merges=[" ".join(pair) for pair in merges],
        flags={"normalizer.nfc": "NFC" in _normalizers(tokenizer, known={"NFC"})},
    )


def _scored_pieces(tokenizer: dict[str, Any], merges: list[list[str]]) -> TokenTable:
    """SentencePiece as tokenizer.json holds it. llama.cpp merges the highest score first."""
    ids = tokenizer["model"]["vocab"]
    vocabulary = TokenTable("llama")
    for text, token in ids.items():
        is_byte = _BYTE.fullmatch(text)
        vocabulary.tokens[token] = (text, TokenType.BYTE if is_byte else TokenType.NORMAL)
    for rank, pair in enumerate(merges):
        vocabulary.scores.setdefault(ids["".join(pair)], -float(rank))
    prepends = "Prepend" in _normalizers(tokenizer, known={"Prepend", "Replace"})
    steps = steps_of(tokenizer.get("pre_tokenizer")) + steps_of(tokenizer.get("piece_normalizer"))
    if any(step["type"] != "Metaspace" for step in steps):
        raise UnsupportedError("its tokenizer splits text in a way that is not known here")
    vocabulary.flags["add_space_prefix"] = prepends or any(
        step.get("prepend_scheme", step.get("prepend")) != "never"
        and step.get("add_prefix_space", True)
        for step in steps
    )
    return vocabulary


def _word_pieces(tokenizer: dict[str, Any]) -> TokenTable:
    """WordPiece marks the pieces inside a word; llama.cpp marks those that start one."""
    model = tokenizer["model"]
    inside = model.get("continuing_subword_prefix", "##")
    vocabulary = TokenTable("bert")
    for text, token in model["vocab"].items():
        continues = text.startswith(inside) and text != inside
        piece = text.removeprefix(inside) if continues else _SPACE + text
        vocabulary.tokens[token] = (piece, TokenType.NORMAL)
    vocabulary.roles["unknown"] = model["vocab"][model.get("unk_token", "[UNK]")]
    normalizer = _normalizers(tokenizer, known={"BertNormalizer"}).get("BertNormalizer", {})
    lowercase, strip_accents = bool(normalizer.get("lowercase")), normalizer.get("strip_accents")
    vocabulary.flags = {
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }
    settings = {"clean_text": False, "handle_chinese_chars": False} | normalizer | model
    vocabulary.word_piece_settings = {
        name: settings[name]
        for name, usual in USUAL_SETTINGS.items()
        if settings.get(name, usual) != usual
    }
    return vocabulary


def _normalizers(tokenizer: dict[str, Any], known: set[str]) -> dict[str, dict[str, Any]]:
    steps = {step["type"]: step for step in steps_of(tokenizer.get("normalizer"))}
    if unknown := steps.keys() - known:
        raise UnsupportedError(f"its tokenizer has a {min(unknown)} normaliser")
    return steps


def _from_sentencepiece(path: Path, settings: dict[str, Any]) -> TokenTable:
    from sentencepiece import SentencePieceProcessor

    try:
        pieces = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise ConversionError("tokenizer.model is not a SentencePiece model") from None
    vocabulary = TokenTable("llama")
    kinds = (
        (pieces.IsUnknown, TokenType.UNKNOWN),
        (pieces.IsControl, TokenType.CONTROL),
        (pieces.IsUnused, TokenType.UNUSED),
        (pieces.IsByte, TokenType.BYTE),
    )
    for token in range(pieces.vocab_size()):
        kind = next((kind for applies, kind in kinds if applies(token)), TokenType.NORMAL)
        vocabulary.tokens[token] = (pieces.IdToPiece(token), kind)
        vocabulary.scores[token] = pieces.GetScore(token)
    if not any(kind == TokenType.BYTE for _, kind in vocabulary.tokens.values()):
        raise UnsupportedError("its SentencePiece model has no byte fallback")
    vocabulary.flags = {
        "add_space_prefix": pieces.EncodeAsPieces("a")[0].startswith(_SPACE),
        "add_bos_token": settings.get("add_bos_token", True),
        "add_eos_token": settings.get("add_eos_token", False),
    }
    return vocabulary


def _assign_roles(
    vocabulary: TokenTable, settings: dict[str, Any], configs: list[dict[str, Any]]
) -> None:
    ids = {text: token for token, (text, _) in vocabulary.tokens.items()}
    for role, theirs in _ROLES.items():
        named = settings.get(f"{theirs}_token")
        candidates = [ids.get(named["content"] if isinstance(named, dict) else named or "")]
        for config in configs:
            listed = config.get(f"{theirs}_token_id")
            candidates += listed if isinstance(listed, list) else [listed]
        tokens = dict.fromkeys(t for t in candidates if t is not None and 0 <= t < vocabulary.size)
        # A GGUF has room for three tokens that end a reply.
        names = ("eos", "eot", "eom") if role == "eos" else (role,)
        vocabulary.roles |= zip(names, tokens, strict=False)


def _read_framing(vocabulary: TokenTable, tokenizer: dict[str, Any]) -> None:
    """Find the tokens that the tokenizer puts before and after a text."""
    if not tokenizer:
        return
    first = last = None
    for step in steps_of(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            first, last = (_template_token(step, step["single"][end]) for end in (0, -1))
        elif step["type"] == "BertProcessing":
            first, last = step["cls"][1], step["sep"][1]
    roles = vocabulary.roles
    if first is not None:
        roles["bos"] = first
    if last is not None:
        if roles.get("eos", last) != last:
            roles["eot"] = roles["eos"]
        roles["eos"] = last
        if vocabulary.model == "bert":
            roles["seperator"] = last
    vocabulary.flags["add_bos_token"] = first is not None
    closing = "add_sep_token" if vocabulary.model == "bert" else "add_eos_token"
    vocabulary.flags[closing] = last is not None


def _template_token(template: dict[str, Any], item: dict[str, Any]) -> int | None:
    if "SpecialToken" in item:  # Version 1 of tokenizer.json refers to it by name.
        item = template["special_tokens"][item["SpecialToken"]["id"]]
    return int(item["ids"][0]) if "ids" in item else None
