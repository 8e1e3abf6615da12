"""Changes a running application's deployments. Serve can only deploy a whole application anew."""

from typing import Any

import ray
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.utils import get_random_string

_POOL_PREFIXES = "target-", "draft-"


def set_pools(application: str, pools: list[Any]) -> None:
    """Adds those of these bound deployments that it lacks, and removes any other pools.

    The application keeps its config and version, so KubeRay and `serve deploy` see no change.
    """
    arguments = {
        (deployment := pool._bound_deployment).name: get_deploy_args(
            deployment.name,
            deployment._replica_config,
            deployment_config=deployment._deployment_config,
            version=get_random_string(),
        )
        for pool in pools
    }

    def edit(controller: Any) -> None:
        manager = controller.application_state_manager
        state = manager._application_states[application]
        target = state._target_state
        if target.deleting or target.deployment_infos is None:
            return
        infos = {
            name: info
            for name, info in target.deployment_infos.items()
            if name in arguments or not name.startswith(_POOL_PREFIXES)
        }
        for name in arguments.keys() - infos.keys():
            infos[name] = deploy_args_to_deployment_info(**arguments[name], app_name=application)
        if infos.keys() != target.deployment_infos.keys():
            target.deployment_infos = infos
            state._update_status(type(state.status).DEPLOYING)
            manager.save_checkpoint()

    controller: Any = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    ray.get(controller.__ray_call__.options(max_task_retries=-1).remote(edit))
