"""The routes that Prometheus and the dashboard poll."""

from time import monotonic

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from caravan.cluster.gateway import UnavailableError
from caravan.cluster.monitoring.messages import Snapshot
from caravan.config.schema import RouterConfig
from caravan.media.limits import MAX_FILE_BYTES, MAX_FILES
from caravan.server.catalog import Catalog
from caravan.server.generation.writers import encode
from caravan.server.monitoring.health import ModelHealth, health_of
from caravan.server.monitoring.metrics import Exposition
from caravan.server.monitoring.recorder import Recorder

_DASHBOARD_TTL_S = 1.0  # all open dashboards share one answer for this long
_UNCACHED = {"cache-control": "no-store"}


def monitoring_routes(catalog: Catalog, recorder: Recorder) -> APIRouter:
    router = APIRouter()
    page_data, stale_s = b"", 0.0

    def health(snapshot: Snapshot) -> dict[str, ModelHealth]:
        status, config = snapshot.status, catalog.config
        return {
            m.name: health_of(m.name, status, config, has_projector=bool(m.modalities))
            for m in catalog.models
        }

    @router.get("/metrics", summary="The whole cluster, for Prometheus", response_class=Response)
    async def metrics() -> Response:
        # Never cached: behind a balancer, an older answer would read as a reset of each counter.
        try:
            snapshot = await recorder.snapshot("totals")
            exposition = Exposition(snapshot, health(snapshot))
        except UnavailableError:
            exposition = Exposition(None, {})
        return Response(generate_latest(exposition), 200, _UNCACHED, CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/dashboard/data", include_in_schema=False)
    async def data() -> Response:
        nonlocal page_data, stale_s
        if monotonic() > stale_s:
            snapshot = await recorder.snapshot("history")
            page = {
                "time_s": snapshot.time_s,
                "policy": (catalog.config.router if catalog.config else RouterConfig()).policy,
                "max_file_bytes": MAX_FILE_BYTES,
                "max_files": MAX_FILES,
                "models": [
                    {
                        "name": name,
                        "task": catalog.by_name[name].task,
                        "modalities": sorted(catalog.by_name[name].modalities),
                        "health": model_health,
                        "depleted": name in snapshot.depleted,
                        "history": snapshot.history.get(name, []),
                    }
                    for name, model_health in health(snapshot).items()
                ],
                "status": snapshot.status,
                "events": snapshot.events,
            }
            page_data, stale_s = encode(page), monotonic() + _DASHBOARD_TTL_S
        return Response(page_data, headers=_UNCACHED, media_type="application/json")

    return router
