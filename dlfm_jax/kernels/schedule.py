"""Deciding from the ids alone where each token's gradient is summed, and when each table row is updated.

A row is updated after the tile that has its id's last token in the batch. That equals an update at the end of the
batch, and finds the row in the cache. Stale weights read the fallback rows, so only those are updated at the end.

A schedule does not depend on the weights. Another thread can build it ahead of training, and models can share it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlfm_jax.kernels.compilation import compile_inline, compile_kernel
from dlfm_jax.kernels.simd import LANES
from dlfm_jax.kernels.tiles import Tiles, count_tiles

UPDATE = np.dtype(
    [("field", np.uint32), ("id", np.uint32), ("sums", np.uint32), ("occurrences", np.float32)], align=True
)
"""A table row, the row of its gradient sums, and the summed weights of the batch's rows in which it occurs."""
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_BUCKETS_PER_ID = 4


class Schedule(NamedTuple):
    """Tiles, with their labels and the order of their updates.

    Attributes:
        tiles: The tokens.
        labels: The label of each lane of each tile, of shape (LANES * tiles,).
        weights: The row weights, of the same shape. A lane without a row has weight 0.
        token_sums: For each token, the row of the gradient sums that it adds to. Row i is for field i's fallback.
        sums_count: The number of those rows. A row is reused once its id has been updated.
        updates: An `UPDATE` for each distinct id of each batch, and for every fallback.
        update_starts: The first update after each tile, and then the number of updates.
    """

    tiles: Tiles
    labels: NDArray[np.float32]
    weights: NDArray[np.float32]
    token_sums: NDArray[np.uint32]
    sums_count: int
    updates: NDArray[np.void]
    update_starts: NDArray[np.uint32]


class _Links(NamedTuple):
    """Workspace for one batch. Tokens are numbered from the batch's first."""

    buckets: NDArray[np.uint32]  # A hash table of first tokens. Any other content counts as empty.
    keys: NDArray[np.uint64]
    first_tokens: NDArray[np.uint32]
    last_tokens: NDArray[np.uint32]  # By first token.
    occurrences: NDArray[np.float32]  # By first token.
    fallback_occurrences: NDArray[np.float32]
    finished_tokens: NDArray[np.uint32]  # The first tokens of the ids whose last token is in the current tile.
    free_sums: NDArray[np.uint32]


def build_schedule(tiles: Tiles, labels: NDArray, weights: NDArray) -> Schedule:
    """Assign the gradient sums, and order the row updates.

    Args:
        tiles: The tokens of any number of batches.
        labels: The labels, of shape (rows,).
        weights: The row weights, of shape (rows,).

    Returns:
        The schedule for `kernels.training.train_batches`.
    """
    field_count = len(tiles.sizes)
    tile_count = len(tiles.starts) - 1
    batch_starts = np.r_[tiles.starts[: -1 : count_tiles(tiles.batch_size)], tiles.starts[-1]]
    batch_tokens = LANES * int(np.diff(batch_starts).max(initial=0))
    id_count = min(batch_tokens, int(tiles.sizes.sum()))
    token_count = LANES * int(tiles.starts[-1])
    rows = np.arange(tiles.row_count)
    lanes = rows + rows // tiles.batch_size * (-tiles.batch_size % LANES)
    by_lane = np.zeros((2, LANES * tile_count), np.float32)
    by_lane[0, lanes] = labels
    by_lane[1, lanes] = weights
    schedule = Schedule(
        tiles,
        labels=by_lane[0],
        weights=by_lane[1],
        token_sums=np.empty(token_count, np.uint32),
        sums_count=0,
        updates=np.empty(min(token_count, len(batch_starts) * id_count) + len(batch_starts) * field_count, UPDATE),
        update_starts=np.zeros(tile_count + 1, np.uint32),
    )
    links = _Links(
        buckets=np.zeros(1 << (_BUCKETS_PER_ID * id_count + 1).bit_length(), np.uint32),
        keys=np.empty(batch_tokens, np.uint64),
        first_tokens=np.empty(batch_tokens, np.uint32),
        last_tokens=np.empty(batch_tokens, np.uint32),
        occurrences=np.empty(batch_tokens, np.float32),
        fallback_occurrences=np.zeros(field_count, np.float32),
        finished_tokens=np.empty(batch_tokens, np.uint32),
        free_sums=np.arange(field_count, field_count + id_count + 1, dtype=np.uint32),
    )
    return schedule._replace(sums_count=field_count + _fill_schedule(schedule, links))


@compile_kernel
def _fill_schedule(schedule: Schedule, links: _Links) -> int:
    """Fill the arrays of `schedule`, using `links`. Return the peak number of non-fallback rows of gradient sums."""
    tiles = schedule.tiles
    tile_count = len(tiles.starts) - 1
    peak_count = 0
    for start in range(0, tile_count, count_tiles(tiles.batch_size)):
        stop = min(start + count_tiles(tiles.batch_size), tile_count)
        _link_tokens(schedule, start, stop, links)
        peak_count = max(peak_count, _assign_sums(schedule, start, stop, links))
        for field in range(len(tiles.sizes)):
            _set_update(schedule, schedule.update_starts[stop], field, 0, field, links.fallback_occurrences[field])
            schedule.update_starts[stop] += 1
            links.fallback_occurrences[field] = 0
    return peak_count


@compile_inline
def _link_tokens(schedule: Schedule, start: int, stop: int, links: _Links) -> None:
    """Record in `links` the first and last token of each id in the tiles from `start` to `stop`, without sorting."""
    tiles = schedule.tiles
    base = LANES * np.int64(tiles.starts[start])
    mask = np.uint64(len(links.buckets) - 1)
    for tile in range(start, stop):
        for vector in range(np.int64(tiles.starts[tile]), np.int64(tiles.starts[tile + 1])):
            field_bits = np.uint64(tiles.fields[np.uint64(vector)]) << np.uint64(32)
            for lane in range(LANES):
                position = np.uint64(LANES * vector + lane)
                token = np.uint32(LANES * vector + lane - base)
                key = field_bits | np.uint64(tiles.ids[position])
                links.keys[token] = key
                bucket = (key * np.uint64(_HASH_MULTIPLIER)) >> np.uint64(32) & mask
                first = _get_bucket(links, bucket, base, token)
                while links.keys[first] != key:
                    bucket = (bucket + np.uint64(1)) & mask
                    first = _get_bucket(links, bucket, base, token)
                links.buckets[bucket] = base + first + 1
                links.first_tokens[token] = first
                links.last_tokens[first] = token
                links.occurrences[token] = 0
                is_present = np.float32(tiles.values[position] != 0)
                links.occurrences[first] += is_present * schedule.weights[np.uint64(LANES * tile + lane)]


@compile_inline
def _get_bucket(links: _Links, bucket: np.uint64, base: np.int64, token: np.uint32) -> np.uint32:
    """Return the first token in `bucket`, or `token` if the bucket was last written in an earlier batch."""
    return np.minimum(np.uint32(links.buckets[bucket] - base - 1), token)


@compile_inline
def _assign_sums(schedule: Schedule, start: int, stop: int, links: _Links) -> int:
    """Assign the sums and list the updates of the tiles from `start` to `stop`. Return the peak number of sums.

    An id holds a row of gradient sums from its first token to its last.
    """
    tiles = schedule.tiles
    base = LANES * np.int64(tiles.starts[start])
    used_count = 0
    peak_count = 0
    for tile in range(start, stop):
        finished_count = 0
        for position in range(np.uint64(LANES * tiles.starts[tile]), np.uint64(LANES * tiles.starts[tile + 1])):
            token = np.uint32(np.int64(position) - base)
            first = links.first_tokens[token]
            # These writes are unconditional, and count only if a counter advances: branches would mispredict.
            schedule.token_sums[position] = links.free_sums[np.uint64(used_count)]
            schedule.token_sums[position] = schedule.token_sums[np.uint64(base + first)]
            used_count += first == token
            links.finished_tokens[np.uint64(finished_count)] = first
            finished_count += links.last_tokens[first] == token
            if tiles.ids[position] == 0:
                field = tiles.fields[position // np.uint64(LANES)]
                schedule.token_sums[position] = field
                links.fallback_occurrences[field] = links.occurrences[first]
                used_count -= first == token
                finished_count -= links.last_tokens[first] == token
        peak_count = max(peak_count, used_count)
        update_count = np.int64(schedule.update_starts[tile])
        for first in links.finished_tokens[:finished_count]:
            first_position = np.uint64(base + first)
            sums = schedule.token_sums[first_position]
            field = tiles.fields[first_position // np.uint64(LANES)]
            _set_update(schedule, update_count, field, tiles.ids[first_position], sums, links.occurrences[first])
            update_count += 1
            used_count -= 1
            links.free_sums[np.uint64(used_count)] = sums
        schedule.update_starts[tile + 1] = update_count
    return peak_count


@compile_inline
def _set_update(
    schedule: Schedule, position: np.integer, field: int, value_id: int, sums: int, occurrences: float
) -> None:
    """Write the `UPDATE` record at `position` of `schedule.updates`."""
    update = schedule.updates[np.uint64(position)]
    update["field"] = field
    update["id"] = value_id
    update["sums"] = sums
    update["occurrences"] = occurrences
