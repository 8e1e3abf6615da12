"""What a run sends and expects.

At scale 1, each named workload takes a small model on two cores some twenty seconds.
"""

import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from random import Random
from typing import Any, TypeVar


@dataclass(frozen=True)
class Conversation:
    """One request for each question, each carrying the questions and replies before it."""

    system: str
    questions: tuple[str, ...]
    max_tokens: int
    ignore_eos: bool = False
    schema: dict[str, Any] | None = None
    grammar: str | None = None  # GBNF to send in place of the schema, which still checks the reply


@dataclass(frozen=True)
class Interruption:
    """A conversation that arrives once the run has streamed so much text.

    Progress, unlike a time, lands it amid the streams on a machine of any speed.
    """

    after_characters: int
    conversation: Conversation


@dataclass(frozen=True)
class Workload:
    """`clients` take the conversations in a closed loop, unless `arrivals_per_s` opens it."""

    conversations: tuple[Conversation, ...]
    clients: int
    interruptions: tuple[Interruption, ...] = ()
    arrivals_per_s: float | None = None


@dataclass(frozen=True)
class RunSettings:
    """What all requests of a run have in common."""

    model: str | None = None  # by default, the first that the server lists
    temperature: float = 0.0
    seed: int = 0
    api_key: str | None = None
    timeout_s: float = 600.0
    chunks_are_tokens: bool = False  # for a server that streams no usage


@dataclass(frozen=True)
class Objective:
    """A request counts towards goodput when it is within both."""

    first_token_ms: float = 5000.0
    inter_token_ms: float = 250.0  # the request's mean


T = TypeVar("T")

# At scale 1, `pressure` keeps four times this many tokens in flight.
PRESSURE_CACHE_CELLS = 512

_CHARACTERS_PER_TOKEN = 4
_LONG_PARAGRAPHS = 43


def _record(**properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _one_of(*values: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(values)}


_SHORT_TEXT = {"type": "string", "maxLength": 30}
_TICKET = _record(
    customer=_record(
        full_name=_SHORT_TEXT,
        delivery_city=_SHORT_TEXT,
        preferred_contact_channel=_one_of("email", "phone", "post"),
    ),
    order=_record(
        reference_number={"type": "integer", "minimum": 0, "maximum": 99999},
        product_name=_SHORT_TEXT,
        quantity_ordered={"type": "integer", "minimum": 0, "maximum": 99},
    ),
    problem_category=_one_of("damaged", "late_delivery", "wrong_item", "billing", "missing_item"),
    refund_requested={"type": "boolean"},
    urgency_level=_one_of("low", "normal", "high"),
)


class _Writer:
    """Draws a run's prompts, and uses no text again while there is an unused one."""

    def __init__(self, seed: str, scale: float) -> None:
        self.random = Random(seed)
        self.scale = scale
        self.texts = tomllib.loads((files(__package__) / "prompts.toml").read_text("utf-8"))
        self.paragraphs = self.deal(
            [text for handbook in self.texts["handbooks"] for text in handbook["paragraphs"]]
        )
        kinds = [self.varied(kind) for kind in self.texts["questions"].values()]
        self.questions = (next(kind) for kind in cycle(kinds))

    def scaled(self, number: int) -> range:
        return range(max(1, round(number * self.scale)))

    def deal(self, items: Sequence[T]) -> Iterator[T]:
        while True:
            yield from self.random.sample(items, len(items))

    def varied(self, questions: Sequence[str]) -> Iterator[str]:
        for variation in cycle(self.texts["variations"]):
            for question in self.random.sample(questions, len(questions)):
                yield f"{question} {variation}".strip()

    def system(self, text: str = "You are a helpful assistant.") -> str:
        # The leading tag keeps a prompt out of what other conversations and runs have cached.
        return f"{self.random.getrandbits(24):06x}. {text}"

    def document(self, n_paragraphs: int) -> str:
        return "\n\n".join(islice(self.paragraphs, n_paragraphs))

    def ask(self, question: str, max_tokens: int, *, ignore_eos: bool = False) -> Conversation:
        return Conversation(self.system(), (question,), max_tokens, ignore_eos)


def _chat(writer: _Writer) -> Workload:
    """one stream of chat, code and reasoning"""
    return Workload(tuple(writer.ask(next(writer.questions), 80) for _ in writer.scaled(6)), 1)


def _edit(writer: _Writer) -> Workload:
    """one stream that edits or quotes its prompt"""
    edits = writer.texts["edits"]
    kinds = cycle(
        [
            writer.deal(edits["code"]),
            (f"{task}\n\n{writer.document(1)}" for task in writer.deal(edits["prose"])),
            (f"{task}\n\n{writer.document(1)}" for task in writer.deal(edits["quote"])),
        ]
    )
    return Workload(tuple(writer.ask(next(next(kinds)), 128) for _ in writer.scaled(4)), 1)


def _streams(writer: _Writer) -> Workload:
    """16 streams with nothing in common"""
    return Workload(tuple(writer.ask(next(writer.questions), 64) for _ in writer.scaled(16)), 16)


def _shared(writer: _Writer) -> Workload:
    """8 clients over three 600-token system prompts, with short answers"""
    desks = writer.deal(
        [
            (
                writer.system("\n\n".join([handbook["role"], *handbook["paragraphs"]])),
                writer.varied(handbook["questions"]),
            )
            for handbook in writer.texts["handbooks"]
        ]
    )
    visits = (next(desks) for _ in writer.scaled(24))
    return Workload(tuple(Conversation(system, (next(asks),), 20) for system, asks in visits), 8)


def _turns(writer: _Writer) -> Workload:
    """4 clients in chats of four turns about a document"""

    def chat() -> Conversation:
        opening = f"{writer.document(2)}\n\nWhat is this text about?"
        follow_ups = writer.random.sample(writer.texts["follow_ups"], 3)
        return Conversation(writer.system(), (opening, *follow_ups), 24)

    return Workload(tuple(chat() for _ in writer.scaled(4)), 4)


def _long(writer: _Writer) -> Workload:
    """one stream, in a chat of three turns about a 4,000-token document"""

    def chat() -> Conversation:
        first, *later = writer.random.sample(writer.texts["follow_ups"], 3)
        questions = f"{writer.document(_LONG_PARAGRAPHS)}\n\n{first}", *later
        # The prompt takes much of the time, so tokens/s compares only at equal reply lengths.
        return Conversation(writer.system(), questions, 80, ignore_eos=True)

    return Workload(tuple(chat() for _ in writer.scaled(1)), 1)


def _pressure(writer: _Writer) -> Workload:
    """four times as many tokens in flight as a cache of 512 cells (times the scale) holds"""
    conversations = tuple(
        writer.ask(f"Discuss these rules.\n\n{writer.document(1)}", 40, ignore_eos=True)
        for _ in writer.scaled(13)
    )
    return Workload(conversations, len(conversations))


def _extract(writer: _Writer) -> Workload:
    """4 clients that turn messages into JSON under a schema"""
    system = writer.system("Turn the customer's message into a support ticket in compact JSON.")
    decks = {name: writer.deal(texts) for name, texts in writer.texts["orders"].items()}

    def ticket() -> Conversation:
        drawn = {name: next(deck) for name, deck in decks.items()}
        message = drawn.pop("messages").format(
            number=writer.random.randint(10000, 99999),
            quantity=writer.random.randint(2, 40),
            **drawn,
        )
        return Conversation(system, (message,), 320, schema=_TICKET)

    return Workload(tuple(ticket() for _ in writer.scaled(8)), 4)


def _stall(writer: _Writer) -> Workload:
    """4 streams, interrupted by 600-token prompts"""
    reply_tokens = 96
    streams = tuple(
        writer.ask(next(writer.questions), reply_tokens, ignore_eos=True) for _ in writer.scaled(4)
    )
    arrivals = writer.scaled(3)
    spacing = len(streams) * reply_tokens * _CHARACTERS_PER_TOKEN // (len(arrivals) + 2)
    interruptions = tuple(
        Interruption(spacing * (n + 1), writer.ask(f"{writer.document(6)}\n\nTitle this text.", 4))
        for n in arrivals
    )
    return Workload(streams, 4, interruptions)


WORKLOADS: dict[str, Callable[[_Writer], Workload]] = {
    "chat": _chat,
    "edit": _edit,
    "streams": _streams,
    "shared": _shared,
    "turns": _turns,
    "pressure": _pressure,
    "extract": _extract,
    "stall": _stall,
    "long": _long,
}


def build_workload(name: str, *, scale: float = 1.0, seed: int = 0) -> Workload:
    """The same seed gives the same prompts; another seed shares no prefix with them."""
    return WORKLOADS[name](_Writer(f"{name} {seed}", scale))
