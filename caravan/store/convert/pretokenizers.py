"""Finds llama.cpp's name for the way a byte-level BPE tokenizer splits text before merging."""

from typing import Any

from caravan.store.convert.checkpoint import UnsupportedError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_THREE_DIGITS = "|".join((_CONTRACTIONS, _WORD, r"\p{N}{1,3}", _REST))
_ONE_DIGIT = "|".join((_CONTRACTIONS, _WORD, r"\p{N}", _REST))

# The splitting steps, and whether a word in the vocabulary is taken whole without merging.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    (("Digits", _GPT2), False): "smollm",
    ((_THREE_DIGITS,), True): "llama-bpe",
    ((_THREE_DIGITS,), False): "smaug-bpe",
    ((_ONE_DIGIT,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def steps_of(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normaliser, pre-tokeniser or post-processor, with sequences flattened."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    (parts,) = (value for value in component.values() if isinstance(value, list))
    return [step for part in parts for step in steps_of(part)]


def pretokenizer_name(tokenizer: dict[str, Any]) -> str:
    splits = (_split_of(step) for step in steps_of(tokenizer.get("pre_tokenizer")))
    key = (tuple(filter(None, splits)), bool(tokenizer["model"].get("ignore_merges")))
    if key not in _NAMES:
        # A near miss would load and then answer worse, with no sign of why.
        raise UnsupportedError("its tokenizer splits text in a way that is not known here")
    return _NAMES[key]


def _split_of(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return _GPT2 if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    if step["type"] == "Split":
        manner = step.get("behavior", "Isolated"), step.get("invert", False)
        # The known patterns match every character, so these two come to the same.
        if manner in (("Isolated", False), ("Removed", True)):
            regex = step["pattern"].get("Regex")
            return str(regex["pattern"] if isinstance(regex, dict) else regex)
    return "unknown"
