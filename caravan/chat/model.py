"""Turns a conversation into a prompt, a grammar and a parser for the reply."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from caravan.chat.files import check_shown, files_in, spliced
from caravan.chat.formats.registry import UNRECOGNISED
from caravan.chat.formats.reply import Layout
from caravan.chat.grammar.constraints import GrammarBuilder, check_size
from caravan.chat.grammar.schema.shapes import ANY_OBJECT
from caravan.chat.grammar.trial import GrammarTrials
from caravan.chat.output.layout import Start
from caravan.chat.output.parser import ReplyParser
from caravan.chat.prompt.capabilities import Capabilities, probe
from caravan.chat.prompt.conversation import fitted, normalised
from caravan.chat.prompt.rendering import RESERVED_VARIABLES, render_prompt
from caravan.chat.prompt.template import CHATML, SlowTemplateError, Template
from caravan.chat.prompt.tools import offered_tools, simplified
from caravan.chat.reply_grammar import ReplyShape, can_think, reply_grammar
from caravan.chat.request import (
    ChatError,
    ChatRequest,
    Constraint,
    Message,
    Named,
    PreparedChat,
    Tool,
)
from caravan.chat.tokenizer import PromptTokenizer, unmarked

if TYPE_CHECKING:
    from caravan.llama.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class ChatModel:
    """One model's way of talking. Its methods block, and are thread-safe."""

    def __init__(
        self,
        vocabulary: "Vocabulary",
        template: str | None,
        tool_template: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        name: str = "the model",
    ) -> None:
        variables = {
            key: "" if token is None else vocabulary.piece(token, special=True).decode()
            for key, token in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos))
        } | dict(kwargs or {})
        template = template or CHATML
        self._plain = probe(Template(template, variables))
        self._with_tools = (
            probe(Template(tool_template, variables)) if tool_template else self._plain
        )
        self._tokenizer = PromptTokenizer(vocabulary, template + (tool_template or ""))
        trials = GrammarTrials(vocabulary.size, self._tokenizer.control)
        self._new_builder = partial(GrammarBuilder, vocabulary, self._tokenizer, trials)
        self._end_tokens = vocabulary.end_tokens
        self.format_name = self._with_tools.format.name
        if self.format_name == UNRECOGNISED.name:
            logger.warning(
                "The tool-call format in the chat template of %s is unrecognised, so tools use the "
                "generic format, which the model may follow less well.",
                name,
            )
        if not self._plain.shows_history:
            logger.warning("The chat template of %s leaves out or refuses earlier messages.", name)

    @property
    def thinks(self) -> bool:
        """Whether its template has thinking tags."""
        return self._plain.tags is not None

    def prepare(
        self,
        request: ChatRequest,
        check_text: Callable[[str], None] | None = None,
        check_length: Callable[[int], None] | None = None,
    ) -> PreparedChat:
        """The checks see the prompt's text and its length, and may raise to spare slow work."""
        _check(request)
        tools = offered_tools(request)
        uses_tools = tools or any(message.get("tool_calls") for message in request.messages)
        capabilities = self._with_tools if uses_tools else self._plain
        protect = self._tokenizer.protect
        variables = {
            name: protect(value, "chat_template_kwargs")
            for name, value in request.template_kwargs.items()
        }
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = capabilities.efforts.get(effort, effort)
        if not (request.add_generation_prompt or request.continue_final_message):
            variables["add_generation_prompt"] = False
        shown = protect(tools, "tools")
        messages = normalised(request.messages, capabilities)
        messages = protect(messages, "messages", has_files=bool(request.files))
        messages = fitted(messages, shown, capabilities)
        text, start = _render(
            messages, shown, variables, capabilities, request.continue_final_message
        )
        capabilities = capabilities.after_prompt(text)
        if check_text:
            check_text(unmarked(text))
        texts, indices = self._tokenizer.tokenize_around_files(text)
        given = (index for m in request.messages for index in files_in(m.get("content") or ""))
        check_shown(given, indices, request.files)
        files = [request.files[index] for index in indices]
        if not (length := sum(map(len, texts)) + sum(file.layout.n_tokens for file in files)):
            raise ChatError("the messages make an empty prompt", "messages")
        if check_length:
            check_length(length)
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        grammar = self._grammar(request, capabilities, start, schemas)
        syntax = capabilities.format.syntax if tools else None
        constrained = request.constraint is not None
        layout = Layout(start, capabilities.tags, syntax, constrained, capabilities.answer)
        read = partial(capabilities.format.read, layout)
        new_parser = partial(ReplyParser, read, schemas, request.parallel_tool_calls)
        visible = self._visible_tokens(capabilities, bool(tools))
        return PreparedChat(
            spliced(texts, files), grammar, visible, new_parser, unmarked(text), files
        )

    def compile(self, constraint: Constraint) -> str:
        """The grammar of a raw completion."""
        with _enforcing(constraint.field):
            return self._new_builder().answer(constraint)

    def _grammar(
        self,
        request: ChatRequest,
        capabilities: Capabilities,
        start: Start,
        schemas: dict[str, Any],
    ) -> str | None:
        choice, constraint = request.tool_choice, request.constraint
        functions = [tool["function"] for tool in request.tools or ()]
        strict = {function["name"] for function in functions if function.get("strict")}
        is_forced = choice == "required" or isinstance(choice, Named)
        follows_schemas = is_forced or constraint or strict & schemas.keys()
        inputs = {name: one for name, one in request.input_constraints.items() if name in schemas}
        budget = request.thinking_budget_tokens if can_think(start, capabilities) else None
        if not (follows_schemas or inputs or budget is not None):
            return None
        builder = self._new_builder()
        shape = ReplyShape(
            start,
            {name: [ANY_OBJECT] for name in schemas},
            request.parallel_tool_calls,
            "free",
            thinking_budget_tokens=budget,
            thinking_budget_message=request.thinking_budget_message,
        )
        if constraint:
            with _enforcing(constraint.field):
                shape = replace(
                    shape, answer="constrained", answer_grammar=builder.answer(constraint)
                )
        for name, one in inputs.items():
            with _enforcing(one.field):
                shape.tools[name] = builder.raw_input(one)
        if isinstance(choice, Named):
            shape = replace(shape, tools={choice.name: shape.tools[choice.name]}, parallel=False)
        if follows_schemas:
            enforced = {name: schemas[name] for name in shape.tools if name not in inputs}
            check_size(enforced, "tools")
            for name, schema in enforced.items():
                with _enforcing("tools", f"in the parameters of {name[:100]}, "):
                    shape.tools[name] = builder.arguments(schema, name in strict)
        shape = replace(shape, answer="forbidden") if is_forced else shape
        with _enforcing(constraint.field if constraint and not shape.tools else "tools"):
            return builder.checked(reply_grammar(shape, capabilities, builder.new_lark()))

    def _visible_tokens(self, capabilities: Capabilities, has_tools: bool) -> frozenset[int]:
        tags, texts = capabilities.tags, list(capabilities.answer.markers)
        texts += [tags.open, tags.close, tags.gap] if tags else []
        if has_tools or capabilities.answer.header:
            texts.append(capabilities.format.syntax.markup)
        controls = self._tokenizer.split(" ".join(texts))[1::2]
        return frozenset(self._tokenizer.control[text] for text in controls) - self._end_tokens


def _render(
    messages: list[Message],
    tools: list[Tool],
    variables: dict[str, Any],
    capabilities: Capabilities,
    continues: bool,
) -> tuple[str, Start]:
    if not (tools and capabilities.format.shows_tools):
        return render_prompt(messages, variables, capabilities, continues)
    try:
        return render_prompt(messages, variables | {"tools": tools}, capabilities, continues)
    except SlowTemplateError:
        raise
    except ChatError:
        plain = {"tools": list(map(simplified, tools))}
        return render_prompt(messages, variables | plain, capabilities, continues)


@contextmanager
def _enforcing(field: str, place: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ChatError(f"{field} cannot be enforced: {place}{cause}", field) from None


def _check(request: ChatRequest) -> None:
    if not request.messages:
        raise ChatError("messages must not be empty", "messages")
    if reserved := sorted(RESERVED_VARIABLES & request.template_kwargs.keys()):
        raise ChatError(f"chat_template_kwargs cannot set {reserved[0]}", "chat_template_kwargs")
    if request.continue_final_message:
        last = request.messages[-1]
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise ChatError(
                "only an assistant message without tool calls can be continued", "messages"
            )
        if request.tool_choice not in ("auto", "none"):
            raise ChatError("a continued message cannot be made to call a tool", "tool_choice")
