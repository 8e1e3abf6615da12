"""A model's chat template, run in a sandbox with what Hugging Face's templates expect."""

import json
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from caravan.chat.request import ChatError
from caravan.errors import UserError

CPU_LIMIT_S = 10.0
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_deadline = threading.local()  # of the rendering on each thread


class SlowTemplateError(ChatError):
    """Rendering ran out of time, so another try would only cost as much again."""


class _OutOfTimeError(TemplateError):
    pass


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source.removeprefix("\ufeff")
        self._variables = variables
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters.update(
            tojson=_to_json, from_json=json.loads, check_time=_check_time, own_list=_own_list
        )
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = _with_own_lists(environment.parse(self.source))
            self._template = environment.from_string(_timed(tree))
        except TemplateSyntaxError as error:
            raise UserError(
                f"the chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        _deadline.cpu_s = time.thread_time() + CPU_LIMIT_S
        _deadline.look_s = time.monotonic() + CPU_LIMIT_S
        try:
            return self._template.render({**self._variables, **variables})
        # A template is a program run on the request's data: it can fail in any way.
        except Exception as error:
            cause = str(error)[:500].encode(errors="ignore").decode()
            message = f"the model's chat template refuses this conversation: {cause}"
            kind = SlowTemplateError if isinstance(error, _OutOfTimeError) else ChatError
            raise kind(message, "messages") from None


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
    if time.monotonic() >= _deadline.look_s:  # the cheaper clock, and never the slower one
        if (left_s := _deadline.cpu_s - time.thread_time()) <= 0:
            raise _OutOfTimeError(f"it takes over the limit of {CPU_LIMIT_S:g} s to render")
        _deadline.look_s = time.monotonic() + left_s


class _OwnList(list[Any]):
    """A list that a template made, and so may change. Kimi's keep a queue of call ids in one."""


def _with_own_lists(tree: nodes.Template) -> nodes.Template:
    for keyword in list(tree.find_all(nodes.Keyword)):
        if isinstance(keyword.value, nodes.List):
            keyword.value = nodes.Filter(keyword.value, "own_list", [], [], None, None)
    return tree


@pass_context  # so that each rendering gets a new list
def _own_list(_: object, items: list[Any]) -> _OwnList:
    return _OwnList(items)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates keep their loops' state in namespaces, on which the general check is very slow.
        if type(obj) is Namespace:
            return not attr.startswith("_")
        if type(obj) is _OwnList and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)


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
    value = list(value) if isinstance(value, GeneratorType) else value  # as `map` returns
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
