"""The comparisons: for each, a workload, a budget, and every contender's settings."""

from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.bare import BareLoop
from benchmarks.peers import Budget, Caravan, IkServer, LlamaServer, PythonServer, Server
from caravan.cli.bench.workloads import PRESSURE_CACHE_CELLS

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"
LONG_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"

Contender = Server | BareLoop


@dataclass(frozen=True)
class Row:
    workload: str
    figures: tuple[str, ...]  # the fields of Summary to compare; the first picks the best peer
    contenders: dict[str, Contender]
    alternatives: dict[str, Contender] = field(default_factory=dict)  # run only when asked for
    model: str = f"{TARGET}:Q4_0"
    scale: float = 1.0
    replicas: int = 1
    kv_cells: int = 8192
    cells_follow_scale: bool = False
    useless_draft: bool = False
    ctx_size: int = Budget.ctx_size
    ik_contenders: dict[str, Contender] = field(default_factory=dict)  # run with --ik-server


# Caravan has one configuration for all rows. The others show what its parts contribute.
_AUTO = Caravan()
_OFF = Caravan("--speculation off", drafts=False)
_STOCK = Caravan("--kernels stock")
_LOOKUP = Caravan(drafts=False)
_ANY_ROW: dict[str, Contender] = {
    "caravan-off": _OFF,
    "caravan-lookup": _LOOKUP,
    "caravan-stock": _STOCK,
    "python": PythonServer(),
    "python-cache": PythonServer("--cache true"),
    "python-lookup": PythonServer(
        "--draft_model prompt-lookup-decoding --draft_model_num_pred_tokens 3"
    ),
}
_GAMMAS = {f"caravan-{gamma}": Caravan(f"--speculation {gamma}") for gamma in (1, 2, 3, 5, 7, 15)}


def _llama(*flags: str, compact_json: bool = False) -> LlamaServer:
    return LlamaServer(" ".join(flags), compact_json)


_compact = partial(_llama, compact_json=True)


def _draft(gamma: int) -> str:
    return f"--spec-type draft-simple --spec-draft-n-max {gamma}"


def _ngram(match: int, gamma: int, types: str = "ngram-simple") -> str:
    sizes = f"--spec-ngram-simple-size-n {match} --spec-ngram-simple-size-m {gamma}"
    return f"--spec-type {types} {sizes}"


# Where no prompt comes back, llama-server's RAM cache only costs it copies.
_ONE = "-np 1 -cram 0"
_SIXTEEN = "-np 16 -kvu -cram 0"
_BOTH = "ngram-simple,draft-simple"
_IK_DRAFT = "--spec-type draft:n_max={},p_min={}"
_IK_NGRAM = "--spec-type ngram-simple:n_max={0},ngram_size_n=3,ngram_size_m={0}"

_ONE_STREAM_PEERS = {
    "llama-plain": _llama(_ONE),
    "llama-draft3": _llama(_ONE, _draft(3)),
    "llama-draft7": _llama(_ONE, _draft(7)),
    "llama-draft7-confident": _llama(_ONE, _draft(7), "--spec-draft-p-min 0.5"),
    # Verifies by rejection sampling, which accepts more above temperature 0.
    "llama-draft3-sampled": _llama(_ONE, _draft(3), "--spec-draft-sampling probabilistic"),
    "llama-ngram3": _llama(_ONE, _ngram(3, 3)),
    "llama-ngram7": _llama(_ONE, _ngram(3, 7)),
    "llama-ngram15": _llama(_ONE, _ngram(3, 15)),
    "llama-ngram3-draft3": _llama(_ONE, _ngram(3, 3, _BOTH)),
    "llama-ngram7-draft3": _llama(_ONE, _ngram(3, 7, _BOTH)),
    "ik-plain": IkServer(_ONE),
    "ik-draft3": IkServer(f"{_ONE} {_IK_DRAFT.format(3, 0)}"),
    "ik-draft3-confident": IkServer(f"{_ONE} {_IK_DRAFT.format(3, 0.75)}"),
    "ik-ngram3": IkServer(f"{_ONE} {_IK_NGRAM.format(3)}"),
    "ik-ngram7": IkServer(f"{_ONE} {_IK_NGRAM.format(7)}"),
}
_SIXTEEN_PEERS = {
    "llama-unified": _llama(_SIXTEEN),
    "llama-split": _llama("-np 16 -no-kvu -cram 0"),
    "llama-ngram3": _llama(_SIXTEEN, _ngram(3, 3)),
}

_PLAIN_OR_DRAFT = "llama-plain llama-draft3"  # which is quicker depends on the CPU
_OVERALL = ("tokens_per_s", "decode_tokens_per_s", "inter_token_p99_ms")


def _pick(peers: dict[str, LlamaServer], *names: str) -> dict[str, Contender]:
    return {name: peers[name] for name in names}


def _one_stream(workload: str, llama: str, ik: str, model: str = f"{TARGET}:Q4_0") -> Row:
    """`llama` and `ik` name each peer's best settings."""
    return Row(
        workload,
        _OVERALL,
        {"caravan": _AUTO, **_pick(_ONE_STREAM_PEERS, *llama.split())},
        {**_ANY_ROW, **_GAMMAS, **_ONE_STREAM_PEERS, "bare-loop": BareLoop()},
        model,
        ik_contenders=_pick(_ONE_STREAM_PEERS, *ik.split()),
    )


ROWS = {
    "chat": _one_stream("chat", _PLAIN_OR_DRAFT, "ik-draft3"),
    "chat-q4km": _one_stream("chat", _PLAIN_OR_DRAFT, "ik-plain ik-draft3", f"{TARGET}:Q4_K_M"),
    "chat-q8": _one_stream("chat", "llama-draft3", "ik-draft3", f"{TARGET}:Q8_0"),
    "chat-f16": replace(
        _one_stream("chat", "llama-draft3", "ik-draft3", f"{TARGET}:F16"), scale=0.5
    ),
    "edit": _one_stream("edit", "llama-ngram3 llama-ngram3-draft3", "ik-ngram7"),
    "long": replace(_one_stream("long", "llama-plain", "ik-plain", LONG_TARGET), ctx_size=8192),
    "useless": replace(_one_stream("chat", "llama-plain", "ik-plain"), useless_draft=True),
    "streams": Row(
        "streams",
        _OVERALL,
        {"caravan": _AUTO, **_pick(_SIXTEEN_PEERS, "llama-unified")},
        {
            **_ANY_ROW,
            **_GAMMAS,
            **_SIXTEEN_PEERS,
            "ik-np16-no-fa": IkServer("-np 16 -cram 0 -fa off"),
            "bare-loop": BareLoop(),
        },
        ik_contenders={"ik-np16": IkServer("-np 16 -cram 0")},
    ),
    "shared": Row(
        "shared",
        ("tokens_per_s", "first_token_median_ms", "cached_share"),
        {"caravan": _AUTO, "llama-np1": _llama("-np 1")},
        {
            **_ANY_ROW,
            **_GAMMAS,
            "llama-np1-draft3": _llama("-np 1", _draft(3)),
            "llama-np1-ngram3": _llama("-np 1", _ngram(3, 3)),
            # A slot for each system prompt, which then stays in it.
            "llama-np3": _llama("-np 3 -no-kvu"),
            "llama-np8": _llama("-np 8 -kvu"),
            "llama-np8-split": _llama("-np 8 -no-kvu"),
            "ik-np3": IkServer("-np 3"),
        },
        ik_contenders={"ik-np1": IkServer("-np 1")},
    ),
    "turns": Row(
        "turns",
        ("tokens_per_s", "reusable_cached_share", "first_token_median_ms"),
        {"caravan": _AUTO, "llama-np4": _llama("-np 4 -no-kvu")},
        {
            **_ANY_ROW,
            "caravan-least-loaded": Caravan("--policy least-loaded"),
            "caravan-round-robin": Caravan("--policy round-robin"),
            "llama-np1": _llama("-np 1"),
            "llama-np1-draft3": _llama("-np 1", _draft(3)),
            "llama-np4-unified": _llama("-np 4 -kvu"),
        },
        replicas=2,
    ),
    "pressure": Row(
        "pressure",
        ("tokens_per_s", "failures"),
        # Three of these requests fit the cache; with more slots than that llama-server fails them.
        {"caravan": _AUTO, "llama-np3": _llama("-np 3 -kvu -cram 0")},
        {**_ANY_ROW, "llama-np16": _llama(_SIXTEEN)},
        kv_cells=PRESSURE_CACHE_CELLS,
        cells_follow_scale=True,
    ),
    "extract": Row(
        "extract",
        ("requests_per_s", "completion_tokens"),
        {
            "caravan": _AUTO,
            "llama-np4": _compact("-np 4 -no-kvu"),
            "llama-np4-draft3": _compact("-np 4 -no-kvu", _draft(3)),
        },
        {
            **_ANY_ROW,
            "llama-np4-schema": _llama("-np 4 -no-kvu"),
            "llama-np4-unified": _compact("-np 4 -kvu"),
            "llama-np1-draft7": _compact("-np 1", _draft(7)),
            # ngram-mod remembers earlier replies, which hold the same keys.
            "llama-np4-ngram-mod": _compact(
                "-np 4 -no-kvu --spec-type ngram-mod --spec-ngram-mod-n-match 4",
                "--spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7",
            ),
        },
    ),
    "stall": Row(
        "stall",
        ("inter_token_p99_ms", "tokens_per_s", "first_token_p99_ms"),
        # A small batch is llama-server's way to chunk a prefill.
        {
            "caravan": _AUTO,
            "llama-np8": _llama("-np 8 -kvu -cram 0"),
            "llama-b32": _llama("-np 8 -kvu -cram 0 -b 32"),
        },
        {**_ANY_ROW, "llama-b128": _llama("-np 8 -kvu -cram 0 -b 128")},
    ),
}
