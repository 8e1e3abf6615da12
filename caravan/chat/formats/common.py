"""What describes a tool format, and the pieces of grammar that all of them use.

A format's grammar begins just after its trigger. llguidance's lexer is greedy and never backs up,
so where two literals compete, neither may be the beginning of the other.
"""

from collections.abc import Callable
from dataclasses import dataclass

from caravan.chat.grammar.lark import Lark
from caravan.chat.grammar.values import Schema, alternatives
from caravan.chat.output.layout import CallSyntax, Layout, read_reply
from caravan.chat.output.parser import ReplyBuilder
from caravan.chat.output.reader import Reader, Reading

Tools = dict[str, Schema]  # the schema of each tool's arguments


@dataclass(frozen=True)
class ToolFormat:
    name: str
    signature: str  # a pattern for how its templates write the call `probe_tool(probe_key=...)`
    syntax: CallSyntax | None
    grammar: Callable[[Lark, Tools, bool], str]
    trigger: str = ""  # the text after which `grammar` applies
    lead: str = ""  # what a well-formed first call has before the trigger
    markers: str = ""  # its other tags, some of which may be control tokens
    answer_header: str = ""
    read: Callable[[Layout, Reader, ReplyBuilder], Reading[None]] = read_reply
    is_native: bool = True  # the template shows tools and calls; otherwise we write them as text
    short_ids: bool = False  # the template demands call ids of nine letters and digits
    calls_exclude_content: bool = False  # its template can show only thinking before a call


def series(lark: Lark, call: str, joint: str, parallel: bool) -> str:
    call = lark.rule(call)
    return f"{call} ({lark.markup(joint)} {call})*" if parallel else call


def object_variants(root: Schema) -> list[Schema]:
    return [one for one in alternatives(root, root) if one.get("type") == "object"]
