"""Subquadratic Hamming-distance search among image hashes, over all eight flips and rotations.

The method is locality-sensitive hashing by bit sampling. Each table buckets the hashes by a random subset of
their bits, and only hashes in one bucket are compared, exactly. There are no false matches, and the number of
tables follows from the accepted probability of missing a pair at the maximum distance. Closer pairs are
missed far less often. The seed is fixed, so results are reproducible.

Flipping an image inverts the signs of its odd frequencies, which is an XOR of the hash with a constant, and
transposing an image transposes the hash. The index holds each hash and its transpose, and a bucket key is the
minimum over the four flips.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tomatodet.utils.errors import TomatodetError

HASH_SIDE = 16
_HASH_BITS = HASH_SIDE * HASH_SIDE
_WORD_BITS = 64
_WORD_COUNT = _HASH_BITS // _WORD_BITS
_MIN_KEY_BITS = 8
_FIRST_WINDOW = 8
_MAX_PAIRS_AT_ONCE = 1 << 20
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing: moves the sampled bits to the top
_INDEX_MASK = np.uint64(0xFFFFFFFF)


def _pack_words(bits: np.ndarray) -> np.ndarray:
    """Convert (N, 16, 16) bits to (4, N) uint64 words."""
    return np.ascontiguousarray(np.packbits(bits.reshape(-1, _HASH_BITS), axis=1).view(np.uint64).T)


_ODD_ROWS, _ODD_COLUMNS = np.indices((HASH_SIDE, HASH_SIDE)) % 2
_FLIP_MASKS = _pack_words(np.stack([0 * _ODD_ROWS, _ODD_ROWS, _ODD_COLUMNS, _ODD_ROWS ^ _ODD_COLUMNS]))


def _parse_hashes(hashes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (M,) indices and (M, 16, 16) bits of the hashes that are not blank."""
    try:
        packed = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8)
        bits = np.unpackbits(packed).reshape(len(hashes), HASH_SIDE, HASH_SIDE)
    except (TypeError, ValueError) as error:
        raise TomatodetError("the list of image hashes is damaged") from error
    indices = np.flatnonzero(bits[:, 0, 0])  # only a blank hash lacks the bit of the mean brightness
    return indices, bits[indices]


def _sort_by_key(words: np.ndarray, sample_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted (N,) bucket keys of (4, N) `words`, and the index of each key's hash."""
    sampled = np.bitwise_xor.reduce(words & sample_mask[:, None])
    flips = np.bitwise_xor.reduce(_FLIP_MASKS & sample_mask[:, None])
    keys = (sampled ^ flips[:, None]).min(0) * _KEY_MULTIPLIER
    entries = np.sort(keys & ~_INDEX_MASK | np.arange(len(keys), dtype=np.uint64))  # faster than argsort
    return entries & ~_INDEX_MASK, (entries & _INDEX_MASK).view(np.int64)


class HashSearch:
    """Finds pairs of a query and a reference hash within a Hamming distance.

    Args:
        queries: N hashes of `compute_image_hash`.
        references: The hashes to search among.
        max_distance: The largest distance of a match, in bits.
        miss_probability: The probability of missing a pair whose distance is exactly `max_distance`.
    """

    def __init__(
        self, queries: Sequence[str], references: Sequence[str], max_distance: int, miss_probability: float
    ) -> None:
        self._query_count = len(queries)
        self._max_distance = max_distance
        self._miss_probability = miss_probability
        self._query_indices, query_bits = _parse_hashes(queries)
        self._query_words = _pack_words(query_bits)
        indices, bits = _parse_hashes(references)
        self._reference_indices = np.tile(indices, 2)
        self._reference_words = _pack_words(np.concatenate([bits, bits.transpose(0, 2, 1)]))

    def find_matches(self) -> np.ndarray:
        """Return (N,) the index of one matching reference for each query, or -1."""
        matches = np.full(self._query_count, -1)
        for sample_mask in self._iter_sample_masks():
            unmatched = np.flatnonzero(matches[self._query_indices] < 0)
            if not len(unmatched):
                break
            for queries, references in self._search_table(sample_mask, unmatched):
                matches[queries] = references
        return matches

    def find_components(self, components: np.ndarray) -> np.ndarray:
        """Merge the (N,) `components` of matching hashes. The queries and references must be the same."""

        def is_connected(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
            return components[queries] == components[references]

        rows = np.arange(len(self._query_indices))
        for sample_mask in self._iter_sample_masks():
            for queries, references in self._search_table(sample_mask, rows, is_connected):
                components = merge_components(components, queries, references)
        return components

    def _iter_sample_masks(self) -> Iterator[np.ndarray]:
        """Yield, for each table, the (4,) uint64 mask of its sampled bits."""
        if not len(self._reference_indices):
            return
        # About one unrelated hash per bucket, given that a key stands for four flips.
        key_bits = max(_MIN_KEY_BITS, round(math.log2(4 * len(self._reference_indices))))
        hit_probability = math.comb(_HASH_BITS - self._max_distance, key_bits) / math.comb(
            _HASH_BITS, key_bits
        )
        rng = np.random.default_rng(0)
        for _ in range(math.ceil(math.log(self._miss_probability) / math.log1p(-hit_probability))):
            # Each bit has its own position within a word, so an XOR of the words loses none of them.
            bits = np.zeros((_WORD_COUNT, _WORD_BITS), bool)
            bits[rng.integers(_WORD_COUNT, size=key_bits), rng.permutation(_WORD_BITS)[:key_bits]] = True
            yield _pack_words(bits)[:, 0]

    def _search_table(
        self,
        sample_mask: np.ndarray,
        query_rows: np.ndarray,
        is_connected: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the query and reference indices of matches in one table, except those already connected.

        A bucket is scanned in windows of doubling size, and a query stops after the first window with a
        match. Thousands of frames of a static camera therefore cost linear time.
        """
        reference_keys, reference_rows = _sort_by_key(self._reference_words, sample_mask)
        query_keys, order = _sort_by_key(self._query_words.take(query_rows, 1), sample_mask)
        query_rows = query_rows[order]
        starts = np.searchsorted(reference_keys, query_keys)
        ends = np.searchsorted(reference_keys, query_keys, "right")
        window = _FIRST_WINDOW
        while len(active := np.flatnonzero(starts < ends)):
            query_rows, starts, ends = query_rows[active], starts[active], ends[active]
            counts = np.minimum(ends - starts, window)
            offsets = counts.cumsum() - counts
            slots = np.repeat(np.arange(len(counts)), counts)
            pair_queries = query_rows[slots]
            pair_references = reference_rows[np.arange(len(slots)) + (starts - offsets)[slots]]
            queries, references = self._query_indices[pair_queries], self._reference_indices[pair_references]
            starts = starts + counts
            pairs: np.ndarray = np.arange(len(slots))
            if is_connected:
                connected = is_connected(queries, references)
                starts[slots[connected & (queries != references)]] = len(reference_keys)
                pairs = np.flatnonzero(~connected)
            pairs = pairs[self._is_match(pair_queries[pairs], pair_references[pairs])]
            starts[slots[pairs]] = len(reference_keys)
            if len(pairs):
                yield queries[pairs], references[pairs]
            window = max(_FIRST_WINDOW, min(2 * window, _MAX_PAIRS_AT_ONCE // len(counts)))

    def _is_match(self, query_rows: np.ndarray, reference_rows: np.ndarray) -> np.ndarray:
        difference = self._query_words.take(query_rows, 1) ^ self._reference_words.take(reference_rows, 1)
        is_match = np.zeros(len(query_rows), bool)
        for flip_mask in _FLIP_MASKS.T:
            distances = np.bitwise_count(difference ^ flip_mask[:, None]).sum(0, np.uint16)
            is_match |= distances <= self._max_distance
        return is_match


def merge_components(components: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Join the components at the ends of each edge.

    Args:
        components: (N,) the component of each node, numbered from 0 in order of first appearance.
        first: (E,) one node of each edge.
        second: (E,) the other node.

    Returns:
        (N,) the merged components, numbered in the same way.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import, and only splitting needs it

    count = components.max(initial=0) + 1
    graph = coo_array((np.ones(len(first), bool), (components[first], components[second])), (count, count))
    return csgraph.connected_components(graph, directed=False)[1][components]
