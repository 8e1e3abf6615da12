"""The tool-call formats and thinking tags that we know, and how to recognise them."""

import re

from caravan.chat.formats.common import ToolFormat
from caravan.chat.formats.gemma import GEMMA
from caravan.chat.formats.harmony import HARMONY
from caravan.chat.formats.hermes import HERMES
from caravan.chat.formats.llama3 import LLAMA3
from caravan.chat.formats.mistral import MISTRAL, MISTRAL_LIST, MISTRAL_WITH_IDS
from caravan.chat.formats.qwen_xml import QWEN_XML
from caravan.chat.output.layout import ThinkTags

_FORMATS = (HERMES, QWEN_XML, LLAMA3, MISTRAL, MISTRAL_WITH_IDS, MISTRAL_LIST, HARMONY, GEMMA)
_THINK_TAGS = (
    ThinkTags("<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant"),
    ThinkTags("<|channel>thought", "<channel|>"),
    ThinkTags("<think>", "</think>", gap="\n\n"),
    ThinkTags("<seed:think>", "</seed:think>"),
    ThinkTags("[THINK]", "[/THINK]"),
)


def native_format(rendered_call: str) -> ToolFormat | None:
    return next((one for one in _FORMATS if re.search(one.signature, rendered_call)), None)


def think_tags(template_source: str) -> ThinkTags | None:
    for tags in _THINK_TAGS:
        # Some templates name only the closing tag, to cut old thinking out.
        closes = "think" in tags.close and tags.close in template_source
        if closes or tags.open in template_source:
            return tags
    return None


def without_thinking(content: str) -> str:
    """What is left of an earlier answer in a template that cuts its thinking out."""
    for tags in _THINK_TAGS:
        content = content.rpartition(tags.close)[2]
    return content
