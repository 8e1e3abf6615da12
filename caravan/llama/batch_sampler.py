"""Caravan's sampling kernel as a backend's `BatchSampler`."""

import logging

import numpy as np

from caravan.cluster.backend import Draw
from caravan.cluster.sampling.sampler import is_greedy, sample
from caravan.cluster.sampling.settings import Sampling
from caravan.kernels.loader import NoKernelsError
from caravan.kernels.sampling import KernelDraw, SamplingKernel
from caravan.llama.library import lib
from caravan.llama.options import KernelChoice

_CHECKED_TOKENS = 1000  # whole blocks and a part of one
_CHECKED_SETTINGS = (
    Sampling(temperature=0),
    Sampling(seed=1, min_p=0.1),
    Sampling(seed=2, temperature=0.7, top_p=0.5),
    Sampling(seed=3, top_k=40, top_p=0.5),
)

logger = logging.getLogger(__name__)


class KernelSampler:
    """Raises NoKernelsError if the kernel cannot run, or disagrees with numpy on a few rows."""

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self._kernel = SamplingKernel(lib._lib, instruction_set)
        self._threads = threads
        row = np.random.default_rng(0).standard_normal(_CHECKED_TOKENS, np.float32)
        draws = [Draw(row, settings, at) for settings in _CHECKED_SETTINGS for at in range(3)]
        if self.sample(draws) != [sample(*draw) for draw in draws]:
            raise NoKernelsError("the sampling kernel failed its self-check")

    def sample(self, draws: list[Draw]) -> list[int | None]:
        if len(draws) == 1 and is_greedy(draws[0].settings):
            return [None]  # one `argmax` takes less time than the call
        return self._kernel.sample(map(_for_kernel, draws), self._threads)


def choose_sampler(choice: KernelChoice, threads: int) -> KernelSampler | None:
    """With `stock` none of Caravan's C++ runs. The tokens are the same either way."""
    if choice == "stock":
        return None
    try:
        return KernelSampler(threads)
    except NoKernelsError as error:
        logger.debug("sampling runs in numpy: %s", error)
        return None


def _for_kernel(draw: Draw) -> KernelDraw:
    row, given, position = draw
    top_k = 1 if is_greedy(given) else min(given.top_k, len(row))
    return row, given.seed % 2**64, position, given.temperature, given.top_p, given.min_p, top_k
