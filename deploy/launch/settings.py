"""How the private Ray is set: on loopback, behind a token, and as quiet as it can be.

llama.cpp's threads meet at barriers, so whatever takes a core from one of them stalls them all.
Each timer here is either off or as slow as its purpose allows.
"""

import os
import secrets

from caravan.deploy.engine_environment import ENGINE_ENVIRONMENT
from caravan.llama.host import FREE_AT_START_VARIABLE, available_memory_bytes

# For the command's own process, whoever started Ray.
DRIVER = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call that comes after the end starts a default Ray
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the working directory
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # on SIGTERM it dumps the stack, and soon aborts
}
_PRIVATE = {
    **DRIVER,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the address is loopback, unless we give one
    # Serve opens a port on every interface for each replica. Only the token guards it.
    "RAY_AUTH_MODE": "token",
    # The agents that these would talk to are not started.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}
# Settings meant for some other cluster.
_FOREIGN = (
    "RAY_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_RUNTIME_ENV_HOOK",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS",
    "RAY_SERVE_ENABLE_HA_PROXY",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED",
)
_QUIET = {
    "OPENBLAS_NUM_THREADS": 1,  # numpy would start a thread for each core in every process
    "RAY_enable_worker_prestart": 0,
    "RAY_prestart_worker_first_driver": 0,
    "RAY_worker_niceness": 0,  # Ray's 15 lets any other program starve the engines
    "RAY_maximum_gcs_destroyed_actor_cached_count": 50,  # each model that sleeps leaves two
    "RAY_maximum_gcs_dead_worker_cached_count": 50,
    "RAY_event_stats": 0,
    "RAY_enable_timeline": 0,
    "RAY_event_log_reporter_enabled": 0,
    "RAY_task_events_report_interval_ms": 0,
    "RAY_debug_dump_period_milliseconds": 0,
    "RAY_memory_monitor_refresh_ms": 0,  # a model that nearly fills the memory is no fault
    "RAY_io_context_event_loop_lag_collection_interval_ms": -1,
    "RAY_raylet_report_resources_period_milliseconds": 1000,
    "RAY_raylet_check_gc_period_milliseconds": 5000,
    "RAY_gcs_pull_resource_loads_period_milliseconds": 10000,
    "RAY_object_manager_timer_freq_ms": 2000,
    "RAY_local_fs_monitor_interval_ms": 10000,
    "RAY_kill_idle_workers_interval_ms": 5000,
    "RAY_report_worker_backlog_interval_ms": 10000,
    "RAY_core_worker_internal_heartbeat_ms": 5000,
    "RAY_io_context_monitor_probe_interval_ms": 10000,
    "RAY_metrics_report_interval_ms": 600000,
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": 600000,
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": 600,
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": 0,
    "RAY_SERVE_LOG_TO_STDERR": 0,
}
# Left alone, the head takes up to a minute to declare a node dead. These make it 3 to 9 s.
QUICK_NODE_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}


def apply(shared_token: str | None = None) -> None:
    """Ray reads these when it is imported, and its processes inherit them.

    `shared_token` is that of a cluster of several machines.
    """
    for name in _FOREIGN:
        os.environ.pop(name, None)
    os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=shared_token or secrets.token_hex(32))
    os.environ[FREE_AT_START_VARIABLE] = str(available_memory_bytes())
    defaults = _QUIET | ENGINE_ENVIRONMENT | (QUICK_NODE_CHECKS if shared_token else {})
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
