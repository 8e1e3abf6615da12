"""Reads a YAML config, remembering the line of each key."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from caravan.config.errors import KeyPath, dotted, validate
from caravan.config.schema import MMPROJ_WORDS, Config
from caravan.config.text_files import encoding_of, read_small
from caravan.errors import UserError

_MAX_VALUES = 100_000  # aliases can make a small file stand for a vast one
_MAX_DEPTH = 32
_VERBATIM = "chat_template_kwargs"  # its keys and values are the template's business
_LABELS = "node_labels"  # Ray compares their names and values as written
_PATH_KEYS = {
    *("model", "mmproj", "chat_template"),
    *("api_key_file", "admin_key_file", "models_dir", "path"),
}
_TEXT_KEYS = {*_PATH_KEYS, "name", "aliases", "revision", "host", "media_hosts", "accelerator_type"}


def load_config(file: Path) -> Config:
    reader = _Reader(file)
    config = validate(reader.read(), reader.locate)
    config.origin.as_read, config.origin.file = config.model_copy(deep=True), file.absolute()
    return config


class _Reader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._lines: dict[KeyPath, int] = {}
        self._values = 0

    def read(self) -> object:
        text = self._text()
        try:
            self._loader = yaml.SafeLoader(text)
            root = self._loader.get_single_node()
            return {} if root is None else self._value(root, ())
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = ", ".join(filter(None, (error.context, error.problem)))
            if "'\\t'" in problem:
                problem = "YAML is indented with spaces, not tabs"
            elif "'`'" in problem:
                problem = "remove the backticks that were copied with the YAML"
            raise UserError(f"{self._file}:{mark.line + 1 if mark else 1}: {problem}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise UserError(f"{self._file} is not YAML: {str(error).splitlines()[0]}") from None

    def locate(self, path: KeyPath) -> str:
        known = next((path[:n] for n in range(len(path), 0, -1) if path[:n] in self._lines), None)
        return f"{self._file}:{self._lines[known] if known else 1}: {dotted(path)}"

    def _text(self) -> str:
        data = read_small(self._file, "a config")
        try:
            text = data.decode(encoding_of(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UserError(f"{self._file}:{line}: this is not UTF-8; save it as UTF-8") from None
        # Text pasted from a web page has no-break spaces where YAML needs plain ones.
        text = re.sub(r"(?m)(^|(?<=[:-]))[ \xa0]+", lambda gap: " " * len(gap[0]), text)
        # YAML refuses a tab even at the end of a line, and Ctrl-Z, which old tools append.
        return re.sub(r"(?<![ \t])[ \t]+(?=[\r\n]|\Z)", "", text.rstrip("\x1a"))

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or len(path) > _MAX_DEPTH:
            raise UserError(f"{self.locate(path[:4])}: is too large, or contains itself")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[(*path, index)] = item.start_mark.line + 1
            return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]
        if _LABELS in path[:-1] and _VERBATIM not in path:
            if not node.tag.startswith("tag:"):
                raise UserError(f'{self.locate(path)}: YAML needs quotes around "{node.tag}"')
            return node.value
        key = next((step for step in reversed(path) if isinstance(step, str)), None)
        if key in _TEXT_KEYS and _VERBATIM not in path and not node.tag.endswith(":null"):
            # As written: a name of 1.10 or a revision of 0123 is not a number.
            is_word = key == "mmproj" and node.value.lower() in MMPROJ_WORDS
            return self._beside(node.value) if key in _PATH_KEYS and not is_word else node.value
        if _VERBATIM in path:
            return self._loader.construct_object(node)
        if re.fullmatch(r"0\d+", node.value):  # YAML would read 010 as octal
            return int(node.value)
        if path[-2:-1] == ("context",) and node.tag.endswith(":str"):  # as if it had no quotes
            node.tag = self._loader.resolve(yaml.ScalarNode, node.value, (True, False))  # type: ignore[no-untyped-call]
        value = self._loader.construct_object(node)
        if key == "flash_attn" and isinstance(value, bool):  # llama.cpp's own on and off
            return "enabled" if value else "disabled"
        return value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        verbatim = _VERBATIM in path or _LABELS in path

        def name(key: yaml.Node) -> str:
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{self._file}:{key.start_mark.line + 1}: a key should be a word")
            return str(key.value if verbatim else key.value.strip().lower().replace("-", "_"))

        written: set[str] = set()
        for key, _ in node.value:
            if name(key) in written:
                self._lines[(*path, name(key))] = key.start_mark.line + 1
                raise UserError(f"{self.locate((*path, name(key)))}: is given twice")
            written.add(name(key))
        self._loader.flatten_mapping(node)  # brings in `<<: *anchor`, ahead of the node's own keys
        node.value = list({name(key): (key, value) for key, value in node.value}.values())
        mapping = {}
        for key, value in node.value:
            self._lines[(*path, name(key))] = key.start_mark.line + 1
            mapping[name(key)] = self._value(value, (*path, name(key)))
        # An empty value leaves a setting at its default.
        return {k: v for k, v in mapping.items() if v is not None or verbatim}

    def _beside(self, source: str) -> str:
        """A relative path starts at the file's folder. What is not there may be a hub's name."""
        folder = self._file.expanduser().absolute().parent
        names = filter(None, (source, source.rpartition(":")[0]))  # a folder may end in :QUANT
        return str(folder / source) if any(os.path.exists(folder / n) for n in names) else source
