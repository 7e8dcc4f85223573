"""One pass over the stored chunk times of a point, in memory that does not grow with their number."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sweepfit.results.metrics.intervals import BATCHES

Floats = NDArray[np.float64]

HEARD_SLOT_S = 0.01
SAME_PIECE_S = 1e-4  # chunks this close came together: no model's step is so short
# Gaps are counted in bins 0.1% wide, from a microsecond up.
_SMALLEST_GAP_S, _GAP_BIN_LOG, _GAP_BINS = 1e-6, 0.001, 26_000


class ChunkTotals:
    """Sums over the window. Chunks of failed requests count only in `heard`."""

    def __init__(self, batches: Iterable[pa.RecordBatch], good: NDArray[np.bool_], start_s: float, duration_s: float):
        self.start_s, self.duration_s = start_s, duration_s
        self.heard = np.zeros(int(duration_s / HEARD_SLOT_S) + 1, bool)
        self.tokens_each_s = np.zeros(int(duration_s) + 1)
        # By request. Decoding is the time between chunks, and the tokens that came of it.
        self.tokens, self.decode_s, self.decoded_tokens = np.zeros((3, len(good)))
        self.first_burst = np.zeros(len(good))  # the chunks that came together with the first
        self.batch_tokens, self.batch_decode_s, self.batch_decoded_tokens = np.zeros((3, BATCHES))
        self._gap_counts, self._gap_sums_s = np.zeros((2, _GAP_BINS))
        first = 0
        for batch in batches:
            self._add(batch, first, good)
            first += len(batch)

    def gap_mean_s(self) -> float | None:
        return float(self._gap_sums_s.sum() / gaps) if (gaps := self._gap_counts.sum()) else None

    def gap_percentile_s(self, percentile: float) -> float | None:
        below = self._gap_counts.cumsum()
        found = np.searchsorted(below, below[-1] * percentile / 100)
        return float(self._gap_sums_s[found] / self._gap_counts[found]) if below[-1] else None

    def _add(self, batch: pa.RecordBatch, first: int, good: NDArray[np.bool_]) -> None:
        at_s = batch["chunk_times_s"].flatten().to_numpy() - self.start_s
        tokens = batch["chunk_tokens"].flatten().to_numpy()
        owner = first + np.repeat(np.arange(len(batch)), batch["chunk_tokens"].value_lengths().to_numpy())
        inside = (at_s >= 0) & (at_s < self.duration_s)
        self.heard[(at_s[inside] / HEARD_SLOT_S).astype(int)] = True
        part = np.clip(at_s / self.duration_s * BATCHES, 0, BATCHES - 1).astype(int)

        counted = inside & good[owner]
        _add_to(self.tokens, owner[counted], tokens[counted])
        _add_to(self.tokens_each_s, at_s[counted].astype(int), tokens[counted])
        _add_to(self.batch_tokens, part[counted], tokens[counted])

        starts = np.diff(owner, prepend=-1) > 0
        piece = np.cumsum(starts | (np.diff(at_s, prepend=-np.inf) > SAME_PIECE_S))
        self.first_burst[owner[starts]] = np.bincount(piece)[piece[starts]]

        later = np.flatnonzero((owner[1:] == owner[:-1]) & good[owner[1:]]) + 1
        gap_s, ends_inside = at_s[later] - at_s[later - 1], inside[later]
        bins = np.log(np.maximum(gap_s[ends_inside], _SMALLEST_GAP_S) / _SMALLEST_GAP_S) / _GAP_BIN_LOG
        bins = np.minimum(bins.astype(int), _GAP_BINS - 1)
        _add_to(self._gap_counts, bins, None)
        _add_to(self._gap_sums_s, bins, gap_s[ends_inside])

        # A last chunk that the length limit cut short says nothing of the pace.
        paced = np.append(owner[1:] == owner[:-1], False)[later] | (tokens[later] >= tokens[later - 1])
        later, gap_s, ends_inside = later[paced], gap_s[paced], ends_inside[paced]
        # A gap that crosses an edge counts in part. Dropping it would drop the longest, such as a preemption's.
        clipped_s = np.clip(at_s, 0, self.duration_s)
        overlap_s = clipped_s[later] - clipped_s[later - 1]
        decoded = tokens[later] * np.divide(overlap_s, gap_s, out=ends_inside.astype(float), where=gap_s > 0)
        _add_to(self.decode_s, owner[later], overlap_s)
        _add_to(self.decoded_tokens, owner[later], decoded)
        _add_to(self.batch_decode_s, part[later], overlap_s)
        _add_to(self.batch_decoded_tokens, part[later], decoded)


def _add_to(totals: Floats, indices: NDArray[np.int64], values: Floats | None) -> None:
    totals += np.bincount(indices, values, len(totals))
