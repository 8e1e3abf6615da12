"""Reads a Lark grammar as one regular expression.

A call's argument is written escaped, or ends at a tag. A pattern can be held to either, and a
nested grammar cannot.
"""

import json
import re
from collections.abc import Iterable

_MAX_WRITTEN_CHARACTERS = 10_000_000  # each use of a rule repeats it, and rules multiply
_TOKEN = re.compile(
    r"""(?P<blank>[ \t\r]+|(?://|\#)[^\n]*)
    |"(?:\\.|[^"\\\n])*"i?
    |/(?:\\.|[^/\\])+/[imsux]*
    |\{[\d, ]+\}|~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?
    |%?[A-Za-z_](?:\w|-(?!>))*|\.\.|->|(?s:.)""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_ESCAPED = re.compile(r"[\\.+*?()|\[\]{}^$#&~-]")
_UNSIGNED_FLOAT = r"(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+"
# What `%import common.NAME` brings.
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _UNSIGNED_FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_UNSIGNED_FLOAT})",
    "NUMBER": rf"{_UNSIGNED_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_UNSIGNED_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#.*",
    "CPP_COMMENT": r"//.*",
    "SQL_COMMENT": r"--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


def regex_of(grammar: str) -> str:
    """Raises ValueError if the grammar is malformed, or nests a rule inside itself."""
    return _Grammar(grammar).pattern()


class _Grammar:
    def __init__(self, text: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._patterns: dict[str, str | None] = {}  # None while a rule is being read
        self._ignored: list[list[str]] = []
        self._gap = ""  # what may stand between terminals
        self._written_characters = 0
        for statement in _statements(text):
            self._declare(statement)

    def pattern(self) -> str:
        if self._ignored:
            ignored = (self._options(body, is_terminal=True) for body in self._ignored)
            self._gap = f"(?:{'|'.join(ignored)})*"
        return self._named("start") + self._gap

    def _declare(self, statement: list[str]) -> None:
        match statement[1:] if statement[0] in ("?", "!") else statement:
            case ["%ignore", *body]:
                self._ignored.append(body)
            case ["%import", "common", ".", name, "->", alias] if name in _COMMON:
                self._patterns[alias] = f"(?:{_COMMON[name]})"
            case ["%import", "common", *names] if (
                imported := set(names) - {".", "(", ",", ")"}
            ) <= _COMMON.keys():
                self._patterns |= {name: f"(?:{_COMMON[name]})" for name in imported}
            case [name, ":", *body] if _NAME.fullmatch(name) and name not in self._bodies:
                self._bodies[name] = body
            case _:
                raise ValueError(f"cannot read the line that begins {' '.join(statement)[:60]!r}")

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise ValueError(f"{name!r} is not defined")
            self._patterns[name] = None
            self._patterns[name] = self._rule(name)
        if (pattern := self._patterns[name]) is None:
            raise ValueError(f"the rule {name!r} is nested inside itself, which is not supported")
        return pattern

    def _rule(self, name: str) -> str:
        """A rule that begins or ends with itself is a loop."""
        before, middle, after = [], [], []
        for option in _split(self._bodies[name]):
            if option[:1] == [name] and option[1:2] and not _repeat(option[1]):
                after.append(option[1:])
            elif option[-1:] == [name]:
                before.append(option[:-1])
            else:
                middle.append(option)
        if not middle:
            raise ValueError(f"the rule {name!r} never ends")
        return "".join(
            _either(self.series(option, name.isupper()) for option in options) + repeat
            for options, repeat in ((before, "*"), (middle, ""), (after, "*"))
            if options
        )

    def _options(self, body: list[str], is_terminal: bool) -> str:
        self._spend(20 * len(body))  # deep brackets are read again at each level
        return _either(self.series(option, is_terminal) for option in _split(body))

    def series(self, tokens: list[str], is_terminal: bool) -> str:
        parts: list[str] = []
        gap = "" if is_terminal else self._gap
        at = 0
        while at < len(tokens):
            token, end = tokens[at], at + 1
            if parts and (repeat := _repeat(token)):
                part = f"(?:{parts.pop()}){repeat}"
            elif token in ("(", "["):
                end = _closing(tokens, at) + 1
                part = self._options(tokens[at + 1 : end - 1], is_terminal) + "?" * (token == "[")
            elif _NAME.fullmatch(token):
                part = gap * token.isupper() + self._named(token)
            elif tokens[end : end + 1] == [".."] and tokens[end + 1 :]:
                end += 2
                part = f"{gap}[{_literal(token)}-{_literal(tokens[end - 1])}]"
            else:
                part = gap + _terminal(token)
            parts.append(part)
            self._spend(len(part))
            at = end
        return "".join(parts)

    def _spend(self, characters: int) -> None:
        self._written_characters += characters
        if self._written_characters > _MAX_WRITTEN_CHARACTERS:
            raise ValueError("it is too large once its rules are written out")


def _statements(text: str) -> list[list[str]]:
    statements: list[list[str]] = []
    begins_line = True
    for match in _TOKEN.finditer(text):
        if match["blank"]:
            continue
        if match[0] in ('"', "/"):  # at once: each later one would be read to the end as well
            raise ValueError(f"a {match[0]} is not closed")
        if match[0] != "\n":
            if not statements or (begins_line and match[0] != "|"):
                statements.append([])
            statements[-1].append(match[0])
        begins_line = match[0] == "\n"
    return statements


def _split(body: list[str]) -> list[list[str]]:
    """The alternatives, without the names that `->` gives them."""
    options: list[list[str]] = [[]]
    at = 0
    while at < len(body):
        end = _closing(body, at) + 1 if body[at] in ("(", "[") else at + 1
        if body[at] == "|":
            options.append([])
        elif body[at] == "->":
            end += 1
        else:
            options[-1] += body[at:end]
        at = end
    return options


def _closing(tokens: list[str], start: int) -> int:
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at] in ("(", "[")) - (tokens[at] in (")", "]"))
        if depth == 0:
            return at
    raise ValueError(f"a {tokens[start]!r} is not closed")


def _either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def _repeat(token: str) -> str:
    """The token as a quantifier, if it is one."""
    if token in ("?", "*", "+"):
        return token
    if len(token) > 1 and token[0] in "{~":
        counts = token.replace(" ", "").strip("{~}").replace("..", ",")
        return f"{{{'0' * counts.startswith(',')}{counts}}}"
    return ""


def _terminal(token: str) -> str:
    if len(token) > 1 and token[0] == "/":
        pattern, _, flags = token[1:].rpartition("/")
        return f"(?{flags}:{pattern})"
    if len(token) > 1 and token.endswith("i"):
        return f"(?i:{_literal(token[:-1])})"
    return _literal(token)


def _literal(token: str) -> str:
    # Lark's strings are JSON's, with \xNN as well.
    spelled = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], token)
    try:
        text = json.loads(spelled, strict=False) if token[0] == '"' else None
    except ValueError:
        text = None
    if text is None:
        raise ValueError(f"cannot read {token[:60]!r}")
    return _ESCAPED.sub(r"\\\g<0>", text)
