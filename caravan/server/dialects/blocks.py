"""A reply as a series of blocks: thinking, text or one call each."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from caravan.chat.output.parser import CallArguments, CallStart, Delta, Reasoning
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation
from caravan.server.generation.writers import Formatter, new_id


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of the called tool
    parts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.parts)


def blocks_of(deltas: list[Delta]) -> list[Block]:
    blocks: list[Block] = []
    for delta in deltas:
        if block := _begun_by(delta, blocks):
            blocks.append(block)
        if not isinstance(delta, CallStart):
            blocks[-1].parts.append(delta.text)
    return blocks


def _begun_by(delta: Delta, blocks: list[Block]) -> Block | None:
    if isinstance(delta, CallStart):
        return Block(len(blocks), "call", delta.name)
    kind: Literal["reasoning", "text"] = "reasoning" if isinstance(delta, Reasoning) else "text"
    goes_on = isinstance(delta, CallArguments) or (blocks and blocks[-1].kind == kind)
    return None if goes_on else Block(len(blocks), kind)


class BlockFormatter(Formatter):
    """A stream of one choice in which each block is opened, added to and closed."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.choice = generation.choices[0]
        self.blocks: list[Block] = []

    def events(self, update: Update) -> bytes:
        data = b""
        for delta in update.deltas:
            if block := _begun_by(delta, self.blocks):
                data += self.close_block(self.blocks[-1], last=False) if self.blocks else b""
                self.blocks.append(block)
                data += self.open_block(block)
            if not isinstance(delta, CallStart):
                self.blocks[-1].parts.append(delta.text)
                data += self.add_to_block(self.blocks[-1], delta.text)
        if self.choice.finish and self.blocks:
            data += self.close_block(self.blocks[-1], last=True)
        return data

    @abstractmethod
    def open_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def add_to_block(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, block: Block, *, last: bool) -> bytes: ...
