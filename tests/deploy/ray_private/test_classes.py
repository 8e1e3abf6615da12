"""Ray keeps every actor class that it sees, so a model that wakes must bring no new one."""

from ray.serve._private.deployment_info import DeploymentInfo

from caravan.actors.router.actor import RouterActor
from caravan.actors.target.actor import TargetActor
from caravan.deploy.ray_private.classes import remote_class, share_pool_classes


def class_id(remote):
    return remote.__ray_metadata__.actor_creation_function_descriptor.function_id


def replica_class(deployment):
    info = DeploymentInfo(None, None, 0, "job", actor_name=f"ServeReplica:caravan:{deployment}")
    return info.actor_def


def test_a_class_has_one_id_wherever_it_is_made_remote():
    afresh = remote_class.__wrapped__
    assert class_id(afresh(TargetActor)) == class_id(afresh(TargetActor))
    assert class_id(afresh(TargetActor)) != class_id(afresh(RouterActor))


def test_the_pools_of_one_role_share_a_class(monkeypatch):
    monkeypatch.setattr(DeploymentInfo, "actor_def", DeploymentInfo.actor_def)  # undone afterwards
    share_pool_classes()
    target = replica_class("target-a-1cpu")
    share_pool_classes()
    assert replica_class("target-b-2cpu") is target
    assert replica_class("draft-a-1cpu") is not target
    assert replica_class("ingress").__ray_metadata__.class_name == "ServeReplica:caravan:ingress"
