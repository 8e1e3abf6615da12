"""The routes that read and delete a stored response."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from caravan.cluster.gateway import Gateway
from caravan.cluster.responses import DeleteResponse, ReadResponse
from caravan.server.catalog import Catalog
from caravan.server.dialects.openai.responses.stored import not_stored
from caravan.server.errors import ApiError, unsupported
from caravan.server.http.transport import TENANT, json_response


def response_routes(catalog: Catalog, gateway: Gateway) -> APIRouter:
    router = APIRouter()

    async def ask(request: Request, call: ReadResponse | DeleteResponse) -> list[bytes]:
        answer = await gateway.stored_responses(request.scope[TENANT].key, call)
        if answer.missing is not None:
            message = not_stored(call.id, catalog.stores_responses)
            raise ApiError(message, status=404, code="response_not_found")
        return answer.found

    @router.get("/v1/responses/{response_id}", summary="A stored response")
    @router.get("/responses/{response_id}", include_in_schema=False)
    async def read(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "streaming a stored response")
        (body,) = await ask(request, ReadResponse(response_id))
        return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")

    @router.delete("/v1/responses/{response_id}", summary="Delete a stored response")
    @router.delete("/responses/{response_id}", include_in_schema=False)
    async def delete(request: Request, response_id: str) -> Response:
        await ask(request, DeleteResponse(response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    return router
