"""Turns a conversation into a prompt, a grammar and a parser for the reply."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from caravan.actors.grammar import GrammarCompiler
from caravan.cluster.text.replies import ReplyParser
from caravan.deploy.chat.constraints import lark_of
from caravan.deploy.chat.request import ChatError, ChatRequest, Constraint, Named, PreparedChat
from caravan.deploy.chat.template import CHATML, Template
from caravan.deploy.chat.tokens import CURSOR, PromptTokenizer

if TYPE_CHECKING:
    from caravan.actors.llama.vocabulary import Vocabulary

__all__ = ["ChatError", "ChatModel", "ChatRequest", "Constraint", "Named", "PreparedChat"]


class ChatModel:
    def __init__(
        self,
        vocabulary: "Vocabulary",
        template: str | None,
        tool_template: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        variables = dict(kwargs or {})
        for name, token in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos)):
            variables[name] = "" if token is None else vocabulary.detokenize([token], special=True)
        self._template = Template(template or CHATML, variables)
        self._tokenizer = PromptTokenizer(vocabulary, self._template.source)
        self._compiler = GrammarCompiler(vocabulary)
        self.format_name = "none"

    def prepare(self, request: ChatRequest) -> PreparedChat:
        if request.tools:
            raise ChatError("tools are not supported", "tools")
        messages = [{**m, "content": m.get("content") or ""} for m in request.messages]
        messages = self._tokenizer.protect(messages, "messages")
        if request.continue_final_message:
            messages[-1]["content"] += CURSOR
        variables = self._tokenizer.protect(request.template_kwargs, "chat_template_kwargs")
        variables.update(
            messages=messages, add_generation_prompt=not request.continue_final_message
        )
        text = self._template.render(variables).partition(CURSOR)[0]
        grammar = self.compile(request.constraint) if request.constraint else None
        return PreparedChat(self._tokenizer.tokenize(text), grammar, frozenset(), ReplyParser)

    def compile(self, constraint: Constraint) -> str:
        grammar = lark_of(constraint)
        try:
            self._compiler.compile(grammar)
        except ValueError as error:
            raise ChatError(f"{constraint.field}: {error}", constraint.field) from None
        return grammar
