"""The routes that watch the cluster: /metrics, and the dashboard's data."""

from time import monotonic

from fastapi import APIRouter
from starlette.responses import Response

from caravan.cluster.gateway import UnavailableError
from caravan.cluster.monitoring.messages import Snapshot
from caravan.config.schema import Config, RouterConfig
from caravan.server.generation.writers import encode
from caravan.server.models import Catalog
from caravan.server.monitoring.health import ModelHealth, health_of
from caravan.server.monitoring.metrics import CONTENT_TYPE, Exposition
from caravan.server.monitoring.recorder import Recorder

_FRESH_S = 1.0  # however many dashboards are open
_UNCACHED = {"cache-control": "no-store"}


def monitoring_routes(catalog: Catalog, recorder: Recorder, config: Config | None) -> APIRouter:
    router = APIRouter()
    page_data, stale_s = b"", 0.0

    def health(snapshot: Snapshot) -> dict[str, ModelHealth]:
        return {m.name: health_of(m.name, snapshot.status, config) for m in catalog.models}

    @router.get("/metrics", summary="The whole cluster, for Prometheus", response_class=Response)
    async def metrics() -> Response:
        # Never cached: behind a balancer, an older answer would read as a reset of each counter.
        try:
            snapshot = await recorder.snapshot("totals")
            exposition = Exposition(snapshot, health(snapshot))
        except UnavailableError:
            exposition = Exposition(None, {})
        return Response(exposition.text(), headers=_UNCACHED, media_type=CONTENT_TYPE)

    @router.get("/dashboard/data", include_in_schema=False)
    async def data() -> Response:
        nonlocal page_data, stale_s
        if monotonic() > stale_s:
            snapshot = await recorder.snapshot("history")
            page = {
                "time_s": snapshot.time_s,
                "policy": (config.router if config else RouterConfig()).policy,
                "models": [
                    {
                        "name": name,
                        "task": catalog.by_name[name].task,
                        "health": model_health,
                        "history": snapshot.history.get(name, []),
                    }
                    for name, model_health in health(snapshot).items()
                ],
                "status": snapshot.status,
                "events": snapshot.events,
            }
            page_data, stale_s = encode(page), monotonic() + _FRESH_S
        return Response(page_data, headers=_UNCACHED, media_type="application/json")

    return router
