"""Ratios of sums over sentences, with bootstrap intervals, in memory that does not grow with the corpus."""

import warnings
from typing import IO

import numpy as np

RESAMPLES = 1000
_BLOCK = 256  # sentences in memory at a time


def means(sums: np.ndarray) -> np.ndarray:
    """From numerators and denominators `[2, ...]`. NaN where nothing was counted."""
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)


def rounded(value: float) -> float | None:
    """As a figure is stored. JSON has no NaN."""
    return None if np.isnan(value) else round(float(value), 4)


class Ratios:
    """Sentences, not tokens, are resampled: tokens of one sentence share their context, and are not independent."""

    def __init__(self, spool: IO[bytes], shape: tuple[int, ...]) -> None:
        """`spool` is an empty file, in which the sentences' figures wait until their number is known."""
        self._spool = spool
        self._count = 0
        self.sums = np.zeros((2, *shape))

    def add(self, figures: np.ndarray) -> None:
        """One sentence's numerators and denominators, `[2, *shape]`."""
        self.sums += figures
        self._spool.write(figures.astype(np.float64).tobytes())
        self._count += 1

    def intervals(self, seed: int) -> np.ndarray:
        """95% percentile intervals, `[*shape, 2]`. NaN where the denominator is 0, or with only one sentence."""
        if self._count < 2:
            return np.full((*self.sums.shape[1:], 2), np.nan)
        numerators, denominators = self.resampled(seed).swapaxes(0, 1)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # 0 / 0, for an empty class
            return np.moveaxis(np.nanpercentile(numerators / denominators, [2.5, 97.5], axis=0), 0, -1)

    def resampled(self, seed: int) -> np.ndarray:
        """The sums of each resample, `[RESAMPLES, 2, *shape]`."""
        random = np.random.default_rng(seed % 2**64)
        sums = np.zeros((RESAMPLES, self.sums.size))
        draws_left = np.full(RESAMPLES, self._count)
        self._spool.seek(0)
        for left in range(self._count, 0, -_BLOCK):
            size = min(_BLOCK, left)
            block = np.frombuffer(self._spool.read(size * self.sums.nbytes)).reshape(size, -1)
            # A multinomial draw, taken apart: how many of the remaining draws fall in this block, and then where.
            draws = random.binomial(draws_left, size / left)
            draws_left -= draws
            sums += random.multinomial(draws, np.full(size, 1 / size)) @ block
        return sums.reshape(RESAMPLES, *self.sums.shape)
