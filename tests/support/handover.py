"""A decoding engine and a prefill engine in one process, with a hand-over between them."""

from caravan.cluster.handover.messages import PieceQueue
from caravan.cluster.handover.receiver import Receiver
from caravan.cluster.handover.sender import Sender


class DirectSource:
    """The decoder takes pieces straight from the sender's queue."""

    def __init__(self, sender):
        self._sender = sender
        self.order = self.queue = None
        self.orders = 0

    def pull(self, order):
        self.close()
        self.order, self.queue = order, PieceQueue()
        self.orders += 1
        self._sender.add(order, self.queue)
        return self.queue

    def close(self):
        if self.order:
            self._sender.cancel(self.order.sequence.id)

    def lose(self):
        if self.order:
            self._sender.cancel(self.order.sequence.id)
            self.queue.ended = True


class Pair:
    """Of two `Harness`es."""

    def __init__(self, decoder, prefiller, **sender_settings):
        self.decoder, self.prefiller = decoder, prefiller
        self.receiver = Receiver(decoder.engine)
        self.sender = Sender(prefiller.engine, **sender_settings)
        self.sources = {}

    def add(self, first, *choices):
        for request in (first, *choices):
            self.decoder.add(request)
        self.sources[first.id] = DirectSource(self.sender)
        self.receiver.expect(first.id, self.sources[first.id])

    def step_decoder(self):
        """Both return what a target's turn does: whether there is more to do."""
        self.decoder.engine.step()
        return self.receiver.step() or self.decoder.engine.busy

    def step_prefiller(self):
        self.prefiller.engine.step()
        return self.sender.step() or self.prefiller.engine.busy

    def run(self, *requests):
        """Until neither side has more to do, as their threads would sleep then."""
        for request in requests:
            self.add(request)
        for _ in range(100_000):
            if not (self.step_decoder() | self.step_prefiller()):
                assert not self.decoder.engine.sequences
                assert not self.prefiller.engine.sequences
                return [self.decoder.outputs[request.id] for request in requests]
        raise AssertionError("the engines never finished")
