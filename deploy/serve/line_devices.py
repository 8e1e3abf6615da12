"""Reserves a line's devices in Ray: all of them, or none.

Each is a placement group that is named for its pool, node and slot. Ray gives a name out once, so
a pool's lines never share a device, and it removes a group when the replica that made it dies.
"""

import time

import ray
from ray.exceptions import RaySystemError
from ray.util.placement_group import PlacementGroup

from caravan.cluster.stages.division import LayerTable
from caravan.deploy.autoscaling import nodes_by_id
from caravan.deploy.placement.lines import LineDevice, choose_devices
from caravan.deploy.placement.per_node import Node
from caravan.deploy.placement.placement import LEAST_BUNDLE_BYTES, TargetPool

_NODE_ID_LABEL = "ray.io/node-id"
_ROOM_TIMEOUT_S = 5  # for what another pool is just giving up
_AVOID_FULL_S = 30


class NoDevicesError(Exception):
    """Says what the line is waiting for."""


class LineDevices:
    """Its calls block."""

    def __init__(self, pool: TargetPool, name: str) -> None:
        self._pool, self._prefix = pool, f"{name}:"
        self.chosen: list[LineDevice] = []  # the last that were reserved, in the order of layers
        self.groups: dict[LineDevice, PlacementGroup] = {}
        self.nodes: dict[str, Node] = {}
        self._full_until_s: dict[tuple[str, int], float] = {}  # those that other pools fill

    def reserve(self, table: LayerTable) -> None:
        """Keeps those that it has, as far as they are still there."""
        try:
            self.nodes = nodes_by_id()
            wanted = self._choose(table)
            for device in self.groups.keys() - wanted:
                ray.util.remove_placement_group(self.groups.pop(device))
            for device in sorted(set(wanted) - self.groups.keys()):  # so one of two rivals wins
                self.groups[device] = self._claim(device)
            for device, group in self.groups.items():
                if not group.wait(_ROOM_TIMEOUT_S):
                    self._full_until_s[device.node, device.slot] = time.monotonic() + _AVOID_FULL_S
                    raise NoDevicesError(f"waiting for room on {self.nodes[device.node].address}")
        except Exception:
            self.release()  # or two lines that each had half might wait for each other
            raise
        self.chosen = wanted

    def release(self) -> None:
        while self.groups:
            ray.util.remove_placement_group(self.groups.popitem()[1])

    def departed(self) -> list[Node]:
        """The line's machines that are dead, or are leaving."""
        live = nodes_by_id()
        return [self.nodes[device.node] for device in self.chosen if device.node not in live]

    def _choose(self, table: LayerTable) -> list[LineDevice]:
        groups = ray.util.placement_group_table().values()
        names = {group["name"] for group in groups if group["state"] != "REMOVED"}
        names -= set(map(self._name, self.groups))
        places = (n.split(":")[-2:] for n in names if n.startswith(self._prefix))
        taken = {(node, int(slot)) for node, slot in places}
        full = {at for at, until_s in self._full_until_s.items() if until_s > time.monotonic()}
        for avoided in (taken | full, taken):
            try:
                return choose_devices(self._pool, self.nodes, avoided, table, self.chosen)
            except ValueError as error:
                shortfall = str(error)
        raise NoDevicesError(shortfall)

    def _claim(self, device: LineDevice) -> PlacementGroup:
        bundle = {"CPU": device.cpus, "GPU": device.reserved_gpus, "memory": LEAST_BUNDLE_BYTES}
        try:
            group: PlacementGroup = ray.util.placement_group(
                [{name: amount for name, amount in bundle.items() if amount}],
                name=self._name(device),
                bundle_label_selector=[{_NODE_ID_LABEL: device.node}],
            )
        except RaySystemError:  # the name has just been taken
            raise NoDevicesError("waiting for a device that no other line has") from None
        return group

    def _name(self, device: LineDevice) -> str:
        return f"{self._prefix}{device.node}:{device.slot}"
