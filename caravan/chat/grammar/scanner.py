"""A place in a text, for the parsers of patterns and of GBNF."""

import re


class Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def peek(self, length: int = 1) -> str:
        """Empty at the end of the text."""
        return self.text[self.at : self.at + length]

    def take(self, *texts: str) -> str:
        """The first of `texts` that comes next; empty if none does."""
        for text in texts:
            if self.text.startswith(text, self.at):
                self.at += len(text)
                return text
        return ""

    def match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if found := regex.match(self.text, self.at):
            self.at = found.end()
        return found
