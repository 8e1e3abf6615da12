"""Where llama-server's chat differs from OpenAI's."""

from caravan.server.dialects import conversation
from caravan.server.dialects.openai.chat_completions import ChatFormatter
from caravan.server.dialects.openai.chat_request import ChatBody, chat_request
from caravan.server.errors import Json
from caravan.server.models import ServedModel


class LlamaChatFormatter(ChatFormatter):
    opening_content = None


def apply_template(body: ChatBody, model: ServedModel) -> Json:
    chat = conversation.prepare(model, chat_request(body, model), None, "messages")
    bos = model.vocabulary.bos
    # /completion adds this token by itself.
    added = model.text_of([bos]) if bos is not None and model.vocabulary.adds_bos else ""
    return {"prompt": chat.text.removeprefix(added)}
