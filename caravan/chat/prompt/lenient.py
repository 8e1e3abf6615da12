"""What llama.cpp's Jinja allows and jinja2 refuses. A GGUF's template may rely on any of it."""

from collections.abc import Callable
from functools import wraps
from types import BuiltinMethodType
from typing import Any

from jinja2 import ChainableUndefined, Undefined, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# jinja2 makes generators of these, which have no length, no index and no JSON.
_LIST_FILTERS = ("map", "select", "reject", "selectattr", "rejectattr", "unique", "items")


class LenientSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+"})

    def __init__(self, **options: Any) -> None:
        super().__init__(undefined=_Missing, **options)
        self.filters.update({name: _as_list(self.filters[name]) for name in _LIST_FILTERS})
        # jinja2's `safe` would escape, as HTML, every text that is added to its result.
        self.filters.update(safe=str, own_list=_own_list)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """A text can be added to any value, such as a parameter's default."""
        if isinstance(left, str) != isinstance(right, str):
            if isinstance(left, BuiltinMethodType) or isinstance(right, BuiltinMethodType):
                raise TypeError("a method cannot be added to a text")  # as `schema.items` is
            return "".join("" if side is None else str(side) for side in (left, right))
        return left + right

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        """What the sandbox withholds is not merely missing, so any use of it fails."""
        hint = f"access to attribute {attribute!r} of {type(obj).__name__!r} object is unsafe"
        return Undefined(hint, exc=SecurityError)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates keep their loops' state in namespaces, on which the general check is very slow.
        if type(obj) is Namespace:
            return not attr.startswith("_")
        if type(obj) is _OwnList and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)


class _Missing(ChainableUndefined):
    """What is missing has missing attributes, no items, and the text of an empty string."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name == "items":
            return list
        if name in ("strip", "lower", "upper", "replace", "title", "capitalize"):
            return getattr("", name)
        return super().__getattr__(name)


def _as_list(apply: Callable[..., Any]) -> Callable[..., list[Any]]:
    # Some filters are given the context before the value.
    place = int(hasattr(apply, "jinja_pass_arg"))

    @wraps(apply)
    def listed(*args: Any, **kwargs: Any) -> list[Any]:
        return [] if args[place] is None else list(apply(*args, **kwargs))

    return listed


class _OwnList(list[Any]):
    """A list that a template made, and so may change. Kimi's keep a queue of call ids in one."""


def with_own_lists(tree: nodes.Template) -> nodes.Template:
    def owned(value: nodes.Node) -> Any:
        is_list = isinstance(value, nodes.List)
        return nodes.Filter(value, "own_list", [], [], None, None) if is_list else value

    for keyword in list(tree.find_all(nodes.Keyword)):
        keyword.value = owned(keyword.value)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = owned(assignment.node)
    return tree


@pass_context  # so that each rendering gets a new list
def _own_list(_: object, items: list[Any]) -> _OwnList:
    return _OwnList(items)
