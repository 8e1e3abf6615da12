"""A Ray that lacks a name which we replace is refused, before anything starts."""

from pathlib import Path

import pytest

from caravan.deploy.ray_private import classes, controller, driver, node
from caravan.errors import UserError

RAYLET = [
    "raylet",
    "--dashboard_agent_command=python agent.py",
    "--runtime_env_agent_command=python main.py",
    "--python_worker_command=python worker.py --node-ip-address=127.0.0.1",
]


def start():
    node.BareRay(Path("/nowhere"), None, None, None).start({})


def connect():
    driver.connect("127.0.0.1:1")


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("ray._private.node.Node.start_api_server", start),
        ("ray._private.node.Node.start_raylet", start),
        ("ray._private.services.ConsolePopen", start),
        ("ray._private.worker.listen_error_messages", connect),
        ("ray._private.utils.set_sigterm_handler", connect),
        ("ray.serve._private.controller.asyncio", controller.slow_serve_controller),
        ("ray.serve._private.deployment_info.DeploymentInfo.actor_def", classes.share_pool_classes),
    ],
)
def test_a_missing_name(monkeypatch, name, use):
    for starter in ("ray.init", "ray.get_actor", f"{node.__name__}._BareNode"):
        monkeypatch.setattr(starter, lambda *_, **__: pytest.fail("it went on"))
    monkeypatch.setattr(node, "silence_ray", lambda: None)
    monkeypatch.setattr(driver, "silence_ray", lambda: None)
    monkeypatch.delattr(name)
    with pytest.raises(UserError, match=f"has no {name}: install the version that Caravan pins"):
        use()


@pytest.mark.parametrize("gone", RAYLET[1:])
def test_a_missing_flag_of_the_raylet(gone):
    assert not set(node._raylet_command(RAYLET, ["ours"])) & set(RAYLET[1:])
    with pytest.raises(UserError, match=f"has no raylet flag {gone.partition('=')[0]}"):
        node._raylet_command([word for word in RAYLET if word != gone], ["ours"])
