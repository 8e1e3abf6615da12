"""A request's calls to the store of responses: for what it refers to, and to keep its own."""

import asyncio

import msgspec

from caravan.cluster.gateway import UnavailableError
from caravan.cluster.responses import (
    ReadHistory,
    ReadItems,
    SaveResponse,
    StoredResponse,
)
from caravan.server import limits
from caravan.server.dialects.openai.responses.request import Item, ResponsesBody
from caravan.server.errors import ApiError, Json
from caravan.server.generation.generation import RequestContext
from caravan.server.generation.writers import encode

_decode_item = msgspec.json.Decoder(Item).decode


async def recall(body: ResponsesBody, context: RequestContext) -> None:
    """Gives the body the items of its previous response, and those that it refers to."""
    body.store &= context.stores_responses
    if body.previous_response_id:
        call = ReadHistory(body.previous_response_id, _most_bytes(context))
        body.earlier = await _read(call, context, {})
    if len(body.earlier) + len(items := body.items()) > limits.MESSAGES:
        raise _too_large("previous_response_id", context)
    if references := {i: item.id or "" for i, item in enumerate(items) if item.is_reference}:
        fields = {item_id: f"input[{i}].id" for i, item_id in references.items()}
        found = await _read(ReadItems([*references.values()], limits.BODY_BYTES), context, fields)
        for i, item in zip(references, found, strict=True):
            items[i] = item


async def save(body: ResponsesBody, response: Json, context: RequestContext) -> bool:
    """Whether it was stored. A reply is never lost for want of the store."""
    items = map(encode, body.items())
    stored = StoredResponse(
        response["id"],
        body.previous_response_id or None,
        encode(response),
        await asyncio.to_thread(list, items) if body.attachments else list(items),
        {item["id"]: encode(item) for item in response["output"]},
    )
    try:
        answer = await context.gateway.stored_responses(context.tenant.key, SaveResponse(stored))
    except UnavailableError:
        return False
    return not (answer.missing or answer.too_large)


def not_stored(stored_id: str, stores_responses: bool) -> str:
    cause = (
        "It was made with store: false or under another key, or it has been deleted, or lost to "
        "newer ones or a restart"
        if stores_responses
        else "This server stores none (router.stored_responses_mb is 0)"
    )
    return f"{stored_id[:200]!r} is not stored. {cause}."


async def _read(
    call: ReadHistory | ReadItems, context: RequestContext, fields: dict[str, str]
) -> list[Item]:
    """`fields` says where the request has the id of each item."""
    answer = await context.gateway.stored_responses(context.tenant.key, call)
    field = "input" if fields else "previous_response_id"
    if answer.missing is not None:
        message = not_stored(answer.missing, context.stores_responses)
        raise ApiError(
            f"{message} Send the whole history, with store: false.",
            fields.get(answer.missing, field),
            code="item_not_found" if fields else "previous_response_not_found",
        )
    items = await asyncio.to_thread(list, map(_decode_item, answer.found))
    text_bytes = sum(map(len, answer.found)) - sum(item.file_chars for item in items)
    if answer.too_large or text_bytes > limits.BODY_BYTES:
        raise _too_large(field, context)
    return items


def _most_bytes(context: RequestContext) -> int:
    return limits.BODY_WITH_FILES_BYTES if context.model.modalities else limits.BODY_BYTES


def _too_large(field: str, context: RequestContext) -> ApiError:
    most = f"{limits.MESSAGES} items or {limits.BODY_BYTES} bytes"
    if context.model.modalities:
        most += f", or {_most_bytes(context)} bytes with its images and sounds"
    return ApiError(f"the stored conversation is over the limit of {most}", field)
