"""The cluster as its operators see it."""

from typing import Literal

from msgspec import Struct

from caravan.cluster.memory_policy import MemoryName

Role = Literal["target", "draft", "encoder"]


class Totals(Struct, kw_only=True):
    """What an engine has done since its start."""

    served: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    steps: int = 0
    gamma: float = 0.0  # drafted tokens per sequence and step, lately
    decode_ms: float = 0.0  # in steps that could speculate, drafting included
    plain_decode_ms: float = 0.0  # what their tokens would have taken without speculation
    handovers_sent: int = 0  # prompts that a prefill replica has read for others
    handovers_received: int = 0  # prompts whose state came from one
    handovers_failed: int = 0  # those that it had to finish reading itself
    handover_tokens: int = 0  # whose state it has received


class StageStatus(Struct, frozen=True, kw_only=True):
    """One actor of a target that is a line of stages. The last is the target itself."""

    node: str
    pid: int
    device: str
    threads: int
    first_layer: int
    end_layer: int
    weight_bytes: int
    kernels: str = ""
    busy_ms: float = 0.0  # in decodes, since its start


class ReplicaStatus(Totals):
    """One target, draft or encoder actor."""

    id: str
    role: Role
    model: str  # the served model; a draft or an encoder reports the model that it works for
    node: str
    pid: int
    device: str
    state: Literal["ready", "draining"] = "ready"
    prefills_only: bool = False  # a target that reads prompts for others, and takes no request
    threads: int = 0
    ctx_size: int = 0
    parallel: int = 0
    kv_total_cells: int = 0
    kv_used_cells: int = 0  # held by running sequences
    kv_shared_cells: int = 0  # the part of those that several of them hold
    kv_cached_cells: int = 0  # kept for reuse, and given up on demand
    ram_cache_bytes: int = 0
    disk_cache_bytes: int = 0  # of the store that it shares with the others on its machine
    adapter: str = ""  # the active LoRA adapters, in words
    adapter_switches: int = 0
    running: int = 0
    waiting: int = 0
    awaiting_media: int = 0  # sequences that wait for an encoder, and take no seat meanwhile
    preemptions: int = 0
    pool: str = ""  # its deployment's name in Serve
    weights: str = ""  # a fingerprint of the model that it has loaded
    memory: MemoryName = "attention"
    mtp: bool = False  # whether a target drafts with its model's own head
    kernels: str = ""  # on the CPU: the instruction set of Caravan's, or "stock" for llama.cpp's
    kernels_reason: str = ""
    offload: str = ""  # what was left on the host for want of room on the GPU, in words
    draft_bytes: int | None = None  # what a target has left on its GPU for each of its drafts
    stages: list[StageStatus] = []  # in the order of the model's layers; none for a whole model
    links_ms: float = 0.0  # that decodes have spent between stages
    # An encoder's. Its `running` and `waiting` count files, and `ram_cache_bytes` is its cache.
    encoded_files: int = 0
    cached_files: int = 0  # asked for, and not encoded again
    encode_ms: float = 0.0

    @property
    def takes_requests(self) -> bool:
        return self.role == "target" and self.state == "ready" and not self.prefills_only

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.awaiting_media)


class StartFailure(Struct):
    """A replica that keeps failing to start, and is tried again."""

    role: Role
    model: str
    cause: str  # of the last attempt
    attempts: int = 1
    backoff_s: float = 0.0  # between the last attempt and the next
    pool: str = ""
    prefills_only: bool = False


class PoolStatus(Struct):
    """A pool whose number of replicas follows the load."""

    name: str
    role: Role
    model: str
    min: int
    max: int
    wanted: int
    ctx_size: int = 0  # as configured, or as a replica last had it
    prefills_only: bool = False

    @property
    def takes_requests(self) -> bool:
        return self.role == "target" and not self.prefills_only


class ModelStatus(Struct):
    """`waiting` is for another model's room, and `evicted` is asleep since it gave up its own."""

    name: str
    state: Literal["ready", "loading", "waiting", "asleep", "evicted", "unloading"]
    pinned: bool
    adapters: list[str] = []
    sleeps_in_s: float | None = None  # if it gets no work, and no other model needs its room


class ClusterStatus(Struct):
    replicas: list[ReplicaStatus]
    queued: dict[str, int]  # requests that wait in the router, by model
    failures: list[StartFailure] = []
    queue_wait_ms: dict[str, float] = {}  # of the request that has waited longest, by model
    scaling: list[PoolStatus] = []
    context_tokens: dict[str, int] = {}  # by model, counting pools that restart or sleep
    models: list[ModelStatus] = []
    stored_responses_bytes: int = 0

    def ready_targets(self, model: str | None = None) -> list[ReplicaStatus]:
        return [r for r in self.replicas if r.takes_requests and model in (None, r.model)]

    def longest_context(self, model: str) -> int:
        """0 while it is not known."""
        sizes = [target.ctx_size for target in self.ready_targets(model)]
        sizes += [p.ctx_size for p in self.scaling if p.model == model and p.takes_requests]
        return max([*sizes, self.context_tokens.get(model, 0)])
