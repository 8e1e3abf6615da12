"""A model's chat template, run in a sandbox with what Hugging Face's templates expect."""

import copy
import json
import threading
import time
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from caravan.chat.prompt.lenient import LenientSandbox, with_own_lists
from caravan.chat.request import ChatError, Message
from caravan.errors import UserError

CPU_LIMIT_S = 10.0
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# TranslateGemma reads these in each part. llama-server has the same default.
_PART_VARIABLES = {"source_lang_code": "en-GB", "target_lang_code": "en-GB"}
# As in llama-server. Without the first, Llama 3's templates say that today is in July 2024.
_DATE_VARIABLES = {"date_string": "%d %b %Y", "datetime": "%b %d %Y"}

_deadline = threading.local()  # of the rendering on each thread


class SlowTemplateError(ChatError):
    """Rendering ran out of time, so another try would only cost as much again."""


class _OutOfTimeError(TemplateError):
    pass


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source.removeprefix("\ufeff")
        self.variables = variables
        self._roles_with_parts: Collection[str] = ()
        environment = LenientSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads, check_time=_check_time)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = with_own_lists(environment.parse(self.source))
            self._template = environment.from_string(_timed(tree))
        except TemplateSyntaxError as error:
            raise UserError(
                f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from None

    def with_parts(self, role: str) -> "Template":
        """The same template, which gets this role's content as a list of one text part."""
        template = copy.copy(self)
        template._roles_with_parts = {*self._roles_with_parts, role}
        return template

    def render(self, variables: Mapping[str, Any]) -> str:
        today = {name: _strftime_now(pattern) for name, pattern in _DATE_VARIABLES.items()}
        variables = {**today, **self.variables, **variables}
        if self._roles_with_parts:
            variables["messages"] = self._in_parts(variables["messages"], variables)
        _deadline.cpu_s = time.thread_time() + CPU_LIMIT_S
        _deadline.next_check_s = time.monotonic() + CPU_LIMIT_S
        try:
            return self._template.render(variables)
        # A template is a program run on the request's data: it can fail in any way.
        except Exception as error:
            cause = str(error)[:500].encode(errors="ignore").decode()
            message = f"the model's chat template refuses this conversation: {cause}"
            kind = SlowTemplateError if isinstance(error, _OutOfTimeError) else ChatError
            raise kind(message, "messages") from None

    def _in_parts(self, messages: list[Message], variables: Mapping[str, Any]) -> list[Message]:
        part = {"type": "text"} | {
            key: variables.get(key, default)
            for key, default in _PART_VARIABLES.items()
            if key in self.source
        }
        return [
            message | {"content": [part | {"text": message["content"]}]}
            if message["role"] in self._roles_with_parts
            else message
            for message in messages
        ]


def _timed(tree: nodes.Template) -> nodes.Template:
    """Whatever can repeat checks the time first, whether or not it prints."""
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))):
        check = nodes.Filter(nodes.Const(None), "check_time", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))  # type: ignore[attr-defined]
        if isinstance(node, nodes.For) and node.test:  # it may keep every item from the body
            node.test = nodes.Or(check, node.test)
    tree.set_environment(tree.environment)  # type: ignore[arg-type]
    return tree


@pass_context  # which keeps Jinja from running it only once, as it compiles
def _check_time(*_: object) -> None:
    if time.monotonic() >= _deadline.next_check_s:  # the cheaper clock, and never the slower one
        if (left_s := _deadline.cpu_s - time.thread_time()) <= 0:
            raise _OutOfTimeError(f"it takes over the limit of {CPU_LIMIT_S:g} s to render")
        _deadline.next_check_s = time.monotonic() + left_s


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
