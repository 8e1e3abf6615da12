"""What an actor is told when it is created."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from caravan.cluster.routing.contexts import FixedPool
from caravan.cluster.routing.messages import Policy
from caravan.cluster.routing.residency import UNLIMITED, Resources
from caravan.cluster.routing.scaling import ScaledPool

Task = Literal["generate", "embed", "rerank"]


class AdapterSpec(NamedTuple):
    name: str
    path: str  # a GGUF adapter on this node


class DiskCacheSpec(NamedTuple):
    path: str
    size_bytes: int


class EncoderRoom(NamedTuple):
    """What a model's encoders take of the card that they share with a target."""

    gpus: float  # the share that they hold together
    size_bytes: int
    unloaded_bytes: int  # the part that is not yet missing from the card's free memory
    borrowers: int  # the targets among which the rest of their share is divided; 0 for none


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What the application runs on. Tests and benchmarks put a scripted backend here."""

    backend: str = "caravan.llama.backend:LlamaBackend"  # called with a spec, a task and a role
    projector: str = "caravan.llama.projector:LlamaProjector"  # called with an `EncoderSpec`
    slice_backend: str = "caravan.llama.slice_backend:SliceBackend"  # called with a stage's spec
    measure_device: str = "caravan.llama.speed:measure_device"  # with that and a `LayerTable`
    gpus: int | None = None  # each machine's, for a backend that llama.cpp cannot count them for
    stall_s: float = 20.0  # a step may always take this long, and longer where steps are slow
    restarts_controller: bool = False  # Serve is ours alone, so a hung controller may be killed
    disk_cache: DiskCacheSpec | None = None
    keep_alive_s: float | None = None  # in place of the HTTP server's, for silent streams


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """A model on a device. A size left as None is chosen from the model and the device."""

    id: str  # unique to this start; also the actor's name in Ray
    router: str  # the router actor's name in Ray
    model: str  # the served model's `RoutedModel.key`, for its drafts too
    path: str  # a GGUF file on this node
    threads: int
    runtime: Runtime = Runtime()
    pool: str = ""
    gpus: float = 0.0
    gpu_ids: tuple[str, ...] = ()  # those that Ray gave it; without any, it takes the first
    gpu_bytes: int | None = None  # a draft's part of its card, where its target has set one
    draft: "EngineSpec | None" = None  # a target's, if the two are to divide a card between them
    draft_replicas: int = 1
    draft_is_loaded: bool = False  # so its part of the card is taken already
    encoders: EncoderRoom | None = None  # a target's, if they share its card
    memory_share: float = 1.0  # how much of the host's memory this actor may count on
    ctx_size: int | None = None
    kv_cells: int | None = None
    parallel: int | None = None
    speculation: Literal["auto", "off"] | int = "auto"  # these three are a target's
    drafter: str | None = None  # "module:name" of a DraftModel, or of what makes one
    has_draft_pool: bool = False
    adapters: tuple[AdapterSpec, ...] = ()
    most_cells: int | None = None  # for a model that shares its device with others, in turns
    model_options: dict[str, Any] = field(default_factory=dict)  # for Model(...)
    context_options: dict[str, Any] = field(default_factory=dict)  # for Context(...)


@dataclass(frozen=True, kw_only=True)
class TargetSpec(EngineSpec):
    task: Task = "generate"
    inter_token_ms: float | None = None
    ram_cache_mb: int | None = None
    prefills_only: bool = False


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(EngineSpec):
    """`path` is the text model's file, of which only the vocabulary and the shape are read."""

    projector_path: str  # an mmproj file on this node
    image_min_tokens: int | None = None  # these two are for projectors that take any size
    image_max_tokens: int | None = None
    noncausal_tokens: int = 512  # the targets' n_ubatch: such a chunk can be no larger
    cache_mb: int = 256


@dataclass(frozen=True, kw_only=True)
class RoutedModel:
    """One version of a model. While it is being swapped, a name has two."""

    key: str  # what its replicas and requests go by
    name: str
    need: Resources  # of a pinned model's replicas, or of one replica in each pool of any other
    pinned: bool
    retired: bool = False  # it only finishes the requests that were made of it
    adapters: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    name: str
    policy: Policy = "kv"
    max_queued: int = 1024  # requests, for each model
    queue_timeout_s: float = 600.0
    stored_responses_mb: int = 256  # for all keys together
    scaled: tuple[ScaledPool, ...] = ()
    fixed: tuple[FixedPool, ...] = ()  # the other pools of targets
    models: tuple[RoutedModel, ...] = ()
    capacity: Resources = UNLIMITED
    can_grow: bool = False  # an autoscaler may add nodes
    registry: tuple[str, int] = ("", 0)  # the id and version of the registry of models
