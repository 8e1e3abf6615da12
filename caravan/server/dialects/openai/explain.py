"""What `"explain": true` adds to a chat completion."""

from msgspec import structs

from caravan.chat.output.text import Utf8Decoder
from caravan.server.errors import Json
from caravan.server.generation.choice import Update
from caravan.server.generation.generation import Generation


class Explainer:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._decoders = [Utf8Decoder() for _ in generation.choices]

    def origins(self, update: Update) -> list[Json]:
        """The tokens as generated, before stop strings and parsing.

        A character that spans tokens goes with the last of them.
        """
        choice, piece = update.choice, self._generation.job.model.piece
        decoder = self._decoders[choice.index]
        origins = choice.origins[len(choice.tokens) - len(update.tokens) :]
        return [
            {"text": decoder.feed(piece(token, special=True)), "origin": origin.name.lower()}
            for token, origin in zip(update.tokens, origins, strict=False)
        ]

    def summary(self) -> Json:
        record = self._generation.record
        placements = [structs.asdict(placement) for placement in record.placements]
        for placement in placements:
            del placement["at_s"]
        return {"placements": placements, **record.timings_ms()}
