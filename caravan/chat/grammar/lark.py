"""Builds a Lark grammar rule by rule, for one vocabulary."""

import json
import re

from caravan.chat.grammar.expressions import NO_MATCH
from caravan.chat.grammar.schema.shapes import String
from caravan.chat.grammar.strings import StringTerminals
from caravan.chat.grammar.trial import CpuBudget
from caravan.chat.grammar.values import Schema
from caravan.chat.tokenizer import PromptTokenizer

ANY_TEXT = "/(?s:.*)/"
# llguidance's lexer is greedy and never backs up, so where two literals compete, neither may be the
# beginning of the other. Markup is therefore always cut at the same places: at blanks and tags.
_LEXEME = re.compile(r"<?[^\s<>]+>?|.", re.DOTALL)
_SHORT_CHAIN = 4
_WITHOUT_BLANKS = {"x-guidance": {"whitespace_flexible": False}}


class Lark:
    """Methods return expressions to be used in later rules."""

    def __init__(self, tokenizer: PromptTokenizer, budget: CpuBudget) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0
        self.check_time = budget.check  # references let a small schema stand for a huge grammar
        self._limits: dict[tuple[String, str], list[str]] = {}

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def rule(self, body: str, attribute: str = "") -> str:
        self.check_time()
        if attribute + body not in self._names:
            name = self._names[attribute + body] = self.new_name()
            self.define(name + attribute, body)
        return self._names[attribute + body]

    def markup(self, text: str) -> str:
        """A format's own text, in which a control token is that token. For other text, `quote`."""
        lexemes = []
        for index, part in enumerate(self._tokenizer.split(text)):
            if index % 2:
                lexemes.append(f"<[{self._tokenizer.control[part]}]>")
            else:
                lexemes += map(quote, _LEXEME.findall(part))
        return " ".join(lexemes)

    def optional(self, text: str) -> str:
        """Markup that may be left out."""
        return f"({self.markup(text)})?" if text else ""

    def text_then(self, text: str, marker: str) -> str:
        """Fixed text and the marker that ends it, as one literal where they can be."""
        plain, rest = self._before_control(marker)
        return f"{quote(text + plain)} {self.markup(rest)}"

    def json(self, schema: Schema) -> str:
        """A scalar, by llguidance's own reading of a schema."""
        return self.rule(f"%json {json.dumps(schema | _WITHOUT_BLANKS)}")

    def limits(self, text: String, mark: str = "") -> list[str]:
        """Terminals that a string must all match, when bare or between these quotes."""
        if (text, mark) not in self._limits:
            self._limits[text, mark] = StringTerminals(self.terminal, mark).limits(text)
        return list(self._limits[text, mark])

    def quoted_string(self, text: String, mark: str) -> str:
        limits = self.limits(text, mark) or [StringTerminals(self.terminal, mark).characters()]
        # With the quotes inside each limit, llguidance can allow whole classes of tokens at once.
        return self.terminal(
            " & ".join(
                f"{'~' * one.startswith('~')}({quote(mark)} {one.lstrip('~')} {quote(mark)})"
                for one in limits
            )
        )

    def text_through(
        self, marker: str, string: String | None = None, lead: str = "", without: str = ""
    ) -> str:
        """Any text up to and including `marker`, with none of the characters of `without`.

        If `string` has limits, the text meets them and is followed by `lead`.
        """
        limits = self.limits(string or String())
        lead = lead if limits else ""
        limits += [f"/[^{re.escape(without)}]*/"] if without else []
        plain, rest = self._before_control(marker)
        if rest:
            text = f"({' & '.join(limits) or ANY_TEXT})"
            ending = quote(lead + plain) if lead + plain else ""
            return f"{self.terminal(f'{text} {ending}')} {self.markup(rest)}"
        if not limits:
            return self.rule(f"{ANY_TEXT} {quote(marker)}", "[lazy]")
        limits.append(f"~({ANY_TEXT} {quote(marker)} {ANY_TEXT})")
        return self.rule(f"{self.terminal(' & '.join(limits))} {quote(lead + marker)}", "[lazy]")

    def tokens_through(self, marker: str, most_tokens: int, message: str = "") -> str:
        """Any text through `marker`. After `most_tokens`, `message` and the marker are forced."""
        # The last lexemes to run out count as matched, so text that ends freely runs out earlier.
        longest, shorter = f"max_tokens={most_tokens}", f"max_tokens={most_tokens - 1}"
        if self._before_control(marker)[1]:
            options = [f"{self.rule(ANY_TEXT, f'[{longest}]')} {quote(message) if message else ''}"]
            if message and most_tokens > 1:
                options.append(self.rule(ANY_TEXT, f"[{shorter}]"))
            return f"{either(options)} {self.markup(marker)}"
        unmarked = f"{ANY_TEXT} & ~({ANY_TEXT} {quote(marker)} {ANY_TEXT})"
        ending = message.partition(marker)[0] + marker
        options = [f"{self.rule(unmarked, f'[{longest}]')} {quote(ending)}"]
        if most_tokens > 1:
            options.append(self.rule(f"{ANY_TEXT} {quote(marker)}", f"[lazy,{shorter}]"))
        return either(options)

    def exactly(self, marker: str) -> str:
        """A marker that may stand where `text_through` also looks for it, which would else win."""
        if self._before_control(marker)[1]:
            return self.markup(marker)
        return self.rule(quote(marker), "[lazy]")

    def before_any_text(self, marker: str, lead: str) -> str:
        """A marker, after blanks, that is not to be read as the beginning of free text."""
        if self._before_control(marker)[1]:
            return f"{self.optional(lead)} {self.markup(marker)}"
        return self.rule(rf"/\s*/ {quote(marker)}", "[lazy]")

    def _before_control(self, marker: str) -> tuple[str, str]:
        """A marker's text before its first control token, and the rest."""
        plain = self._tokenizer.split(marker)[0]
        return plain, marker[len(plain) :]

    def terminal(self, body: str) -> str:
        self.check_time()
        if (key := f"terminal {body}") not in self._names:
            self._names[key] = self.new_name().upper()
            self.define(self._names[key], body)
        return self._names[key]


def quote(text: str) -> str:
    return json.dumps(text)


def compiled_first(chain: list[str]) -> str:
    """Adds no text. Each of these rules may refer to earlier ones, in a chain of any length.

    llguidance compiles a rule where it first meets it, and would else recurse down the chain.
    """
    return f"(/{NO_MATCH}/ {' '.join(chain)})?" if len(chain) > _SHORT_CHAIN else ""


def either(options: list[str]) -> str:
    if not options:
        raise ValueError("the schema allows no value")
    return f"({' | '.join(dict.fromkeys(options))})"
