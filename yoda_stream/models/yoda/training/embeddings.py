"""Learns item embeddings by sampled softmax over cos(mean of a person's previous items, next item).

An embedding is the sum of a row for the item's id and rows for its catalog tokens. Negatives are
drawn in proportion to the root of popularity, with no correction, so a cosine models the next
item's probability divided by that root.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from yoda_stream.kernels.array_types import (
    BoolArray,
    Float32Array,
    Int8Array,
    Int32Array,
    Int64Array,
    RecordArray,
)
from yoda_stream.models.history import History
from yoda_stream.models.item_stats import EMBEDDING_SCALE
from yoda_stream.models.yoda.serving.feature_layout import N_LEARNED_DIMENSIONS
from yoda_stream.models.yoda.serving.retrieval import RECENCY_DECAY
from yoda_stream.models.yoda.training.clustering import iterate_row_blocks, normalize_rows
from yoda_stream.models.yoda.training.embedding_kernels import (
    CHUNK,
    WINDOW,
    Batch,
    Parameters,
    add_example_gradients,
    apply_gradients,
    compose_vectors,
    compute_queries,
    fill_batch,
)

INVERSE_TEMPERATURE = np.float32(10)
POPULARITY_EXPONENT = 0.5

_BATCH_SIZE = 512
_CHUNK_LENGTH = 16  # Consecutive targets share the vectors of their windows.
_NEGATIVE_COUNT = 256
_LEARNING_RATE = 0.15
_DECAY_FRACTION = 0.5  # The rate falls to 0 over this final fraction of the steps.
_INITIAL_STD = 0.1
_INITIAL_SQUARED_GRADIENT = 0.1
_ID_WEIGHT = 0.5  # An item's token weights have unit length.
_DROPOUT = 0.3
_DROPPED_WEIGHT = 0.02  # Not 0, so that no window is empty.
_DROPOUT_MASK_COUNT = 4 * _BATCH_SIZE
# The epoch count is the one that yields the target example count, within these bounds.
_TARGET_EXAMPLE_COUNT = 1_200_000
_MIN_EPOCHS = 1
_MAX_EPOCHS = 6
_REPLAY_FRACTION = 0.15  # Of the epochs, for events that an earlier call trained on.


class LearnedEmbeddings(NamedTuple):
    """The embeddings of the items of a sample of `event_count` events, and of the tokens."""

    rows: Int32Array  # distinct, and ascending for a model's tables
    vectors: Float32Array  # [len(rows), N_LEARNED_DIMENSIONS], of unit length
    token_vectors: Float32Array  # [token count, N_LEARNED_DIMENSIONS]
    event_count: int

    def renumber_rows(self, old_rows: Int64Array) -> Self:
        """Return the embeddings in which row r is what row `old_rows[r]` is here."""
        rows = np.argsort(old_rows).astype(np.int32)[self.rows]
        order = np.argsort(rows)
        return self._replace(rows=rows[order], vectors=self.vectors[order])


def quantize_embeddings(embeddings: LearnedEmbeddings, token_matrix: sparse.csr_array) -> Int8Array:
    """Return a vector for each row of `token_matrix`; from its tokens if not in `embeddings`."""
    quantized = np.zeros((token_matrix.shape[0], N_LEARNED_DIMENSIONS), np.int8)
    scale = np.float32(EMBEDDING_SCALE)
    for block in iterate_row_blocks(len(embeddings.rows)):
        quantized[embeddings.rows[block]] = np.rint(embeddings.vectors[block] * scale)
    other_rows = np.delete(np.arange(len(quantized)), embeddings.rows)
    for block in iterate_row_blocks(len(other_rows)):
        vectors = normalize_rows(token_matrix[other_rows[block]] @ embeddings.token_vectors)
        quantized[other_rows[block]] = np.rint(vectors * scale)
    return quantized


class EmbeddingTrainer:
    """Trains on a growing prefix of one history; each call continues from the previous one."""

    def __init__(self, token_matrix: sparse.csr_array, seed: int) -> None:
        """Initialize with `seed` the items that have the rows of `token_matrix` as tokens."""
        self._rng = np.random.default_rng(seed)
        self._item_count = token_matrix.shape[0]
        self._trained_event_count = 0
        ids = sparse.eye_array(self._item_count, dtype=np.float32, format="csr") * _ID_WEIGHT
        matrix = sparse.hstack([ids, token_matrix], format="csr")
        values = self._rng.standard_normal((matrix.shape[1], N_LEARNED_DIMENSIONS), np.float32)
        values *= _INITIAL_STD
        self._parameters = Parameters(
            ptr=matrix.indptr.astype(np.int64),
            rows=matrix.indices.astype(np.int32, copy=False),
            weights=matrix.data.astype(np.float32, copy=False),
            values=values,
            squared_gradients=np.full(len(values), _INITIAL_SQUARED_GRADIENT, np.float32),
        )

    def fit_embeddings(self, history: History, item_indexes: Int64Array) -> LearnedEmbeddings:
        """Train on `history`; return the embeddings of its clicked rows.

        `item_indexes` has the trainer's index of each row of `history`.
        """
        rows, is_first, event_indexes = _build_sequences(history)
        sequence = item_indexes.astype(np.int32)[rows]
        chunks = _split_into_chunks(is_first)
        counts = np.bincount(sequence, minlength=self._item_count)
        if len(chunks):
            is_new = event_indexes[chunks["stop"] - 1] >= self._trained_event_count
            self._train_on_chunks(sequence, self._schedule_chunks(chunks, is_new), counts)
        self._trained_event_count = len(history.events)
        items = item_indexes[: history.items.n_clicked].astype(np.int32)
        vectors = np.empty((len(items), N_LEARNED_DIMENSIONS), np.float32)
        compose_vectors(self._parameters, items, vectors, np.empty(len(items), np.float32))
        token_vectors = self._parameters.values[self._item_count :].copy()
        rows = np.arange(len(items), dtype=np.int32)
        return LearnedEmbeddings(rows, vectors, token_vectors, len(history.events))

    def _schedule_chunks(self, chunks: RecordArray, is_new: BoolArray) -> RecordArray:
        """Repeat each chunk once an epoch, and shuffle the repeats evenly over the run."""
        target_count = (chunks["stop"] - chunks["start"]).sum()
        epochs = np.clip(_TARGET_EXAMPLE_COUNT / target_count, _MIN_EPOCHS, _MAX_EPOCHS)
        expected_repeats = np.where(is_new, epochs, _REPLAY_FRACTION * epochs)
        repeats = (expected_repeats + self._rng.random(len(chunks))).astype(np.int64)
        indexes = np.repeat(np.arange(len(chunks)), repeats)
        epoch = np.arange(len(indexes)) - (np.cumsum(repeats) - repeats)[indexes]
        progress = (epoch + self._rng.random(len(indexes))) / repeats[indexes]
        scheduled: RecordArray = chunks[indexes[np.argsort(progress)]]
        return scheduled

    def _train_on_chunks(
        self, sequence: Int32Array, chunks: RecordArray, counts: Int64Array
    ) -> None:
        rng = self._rng
        ends = np.cumsum(chunks["stop"] - chunks["start"])
        step_count = -(-int(ends.max(initial=0)) // _BATCH_SIZE)
        bounds = np.searchsorted(ends, _BATCH_SIZE * np.arange(step_count + 1), side="right")
        proposal = counts**POPULARITY_EXPONENT
        shape = (step_count, _NEGATIVE_COUNT)
        negatives = rng.choice(self._item_count, shape, p=proposal / proposal.sum())
        capacity = _BATCH_SIZE + _CHUNK_LENGTH
        is_kept = rng.random((_DROPOUT_MASK_COUNT + capacity, WINDOW)) >= _DROPOUT
        recency = 1 / (1 + RECENCY_DECAY * np.arange(WINDOW))
        window_weights = ((is_kept + _DROPPED_WEIGHT) * recency).astype(np.float32)
        batch = Batch.allocate(capacity, _NEGATIVE_COUNT)
        for step in range(step_count):
            batch.items[:_NEGATIVE_COUNT] = negatives[step]
            example_count, slot_count = fill_batch(
                sequence,
                chunks[bounds[step] : bounds[step + 1]],
                window_weights[rng.integers(_DROPOUT_MASK_COUNT) :],
                _NEGATIVE_COUNT,
                batch,
            )
            compose_vectors(self._parameters, batch.items[:slot_count], batch.vectors, batch.norms)
            compute_gradients(batch, example_count, _NEGATIVE_COUNT, slot_count)
            rate = _LEARNING_RATE * min(1.0, (1 - step / step_count) / _DECAY_FRACTION)
            apply_gradients(batch, slot_count, rate, self._parameters)


def compute_gradients(
    batch: Batch, example_count: int, negative_count: int, slot_count: int
) -> None:
    """Write the gradient of the summed cross-entropy of `batch` with respect to its vectors.

    It has `example_count` examples and `slot_count` slots, the first `negative_count` negatives.
    """
    compute_queries(example_count, batch)
    queries = batch.queries[:example_count]
    negatives = batch.vectors[:negative_count]
    odds = queries @ (negatives * INVERSE_TEMPERATURE).T
    np.exp(odds, out=odds)
    target_odds = np.exp(batch.target_cosines[:example_count] * INVERSE_TEMPERATURE)
    totals = odds @ np.ones(negative_count, np.float32) + target_odds
    scale = (INVERSE_TEMPERATURE / totals)[:, None]
    np.matmul(odds.T, queries * scale, out=batch.gradients[:negative_count])
    batch.gradients[negative_count:slot_count] = 0
    cosine_gradients = (target_odds / totals - 1) * INVERSE_TEMPERATURE
    add_example_gradients((odds @ negatives) * scale, cosine_gradients, batch)


def _build_sequences(history: History) -> tuple[Int32Array, BoolArray, Int64Array]:
    """Concatenate each person's items in time order, without immediate repeats.

    Also returns whether each is its person's first, and its index in `history.events`.
    """
    persons = np.repeat(history.links.persons, np.diff(history.event_ptr))
    order = np.argsort(persons, kind="stable")
    items = history.events["item"][order]
    is_first = np.diff(persons[order], prepend=-1) != 0
    is_kept = is_first | (np.diff(items, prepend=-1) != 0)
    return items[is_kept], is_first[is_kept], order[is_kept]


def _split_into_chunks(is_first: BoolArray) -> RecordArray:
    """Return CHUNK records that cover every position at which `is_first` is False."""
    bounds = np.append(np.flatnonzero(is_first), len(is_first))
    chunk_counts = -(-(np.diff(bounds) - 1) // _CHUNK_LENGTH)
    persons = np.repeat(np.arange(len(chunk_counts)), chunk_counts)
    ranks = np.arange(len(persons)) - (np.cumsum(chunk_counts) - chunk_counts)[persons]
    chunks = np.empty(len(persons), CHUNK)
    chunks["start"] = bounds[persons] + 1 + ranks * _CHUNK_LENGTH
    chunks["context"] = np.maximum(chunks["start"] - WINDOW, bounds[persons])
    chunks["stop"] = np.minimum(chunks["start"] + _CHUNK_LENGTH, bounds[persons + 1])
    return chunks
