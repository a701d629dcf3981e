"""The index of each input of the aggregator. All inputs are from 0 to 1.

A model stores its aggregator weights by these indexes, so they are part of the model format.
"""

from enum import IntEnum


class CandidateFeature(IntEnum):
    """The inputs that describe one candidate, in blocks that kernels write as vectors."""

    # Fourth roots of the co-occurrence channels, from the newest session item.
    NEWEST_NEXT = 0
    NEWEST_LATER = 1
    NEWEST_TOGETHER = 2
    NEWEST_EARLIER = 3
    NEWEST_RECENT = 4
    NEWEST_TWO_HOPS = 5
    NEWEST_THREE_HOPS = 6
    NEWEST_CONTENT = 7
    # The same from the older session items, weighted by recency.
    OLDER_NEXT = 8
    OLDER_LATER = 9
    OLDER_TOGETHER = 10
    OLDER_EARLIER = 11
    OLDER_RECENT = 12
    OLDER_TWO_HOPS = 13
    OLDER_THREE_HOPS = 14
    OLDER_CONTENT = 15
    # From all leading items, weighted by interest. As sums of roots, they favor many small votes.
    CONSENSUS_NEXT = 16
    CONSENSUS_LATER = 17
    CONSENSUS_TOGETHER = 18
    CONSENSUS_EARLIER = 19
    CONSENSUS_RECENT = 20
    CONSENSUS_TWO_HOPS = 21
    CONSENSUS_THREE_HOPS = 22
    CONSENSUS_CONTENT = 23
    # The columns of `item_stats`.
    SESSION_COUNT = 24
    RECENT_COUNT = 25
    LATEST_COUNT = 26
    REPEAT_RATE = 27
    REVISIT_RATE = 28
    ENTRY_RATE = 29
    SHORT_TERM_COUNT = 30
    LONG_TERM_COUNT = 31
    # Fourth roots of scores.
    RETRIEVAL_SCORE = 32
    BROAD_CLUSTER_SCORE = 33
    TREND_SCORE = 34
    RETRACE_SCORE = 35  # It followed the session's first visit to the newest item.
    # Similarities to the session embedding.
    NEWEST_EMBEDDING_SIMILARITY = 36
    NEWEST_PROPERTY_SIMILARITY = 37
    OLDER_EMBEDDING_SIMILARITY = 38
    OLDER_PROPERTY_SIMILARITY = 39
    # The affinity channels, aggregated like the co-occurrence channels.
    NEWEST_LEARNED = 40
    NEWEST_TEXT = 41
    NEWEST_PERSON = 42
    NEWEST_LINEAR = 43
    OLDER_LEARNED = 44
    OLDER_TEXT = 45
    OLDER_PERSON = 46
    OLDER_LINEAR = 47
    CONSENSUS_LEARNED = 48
    CONSENSUS_TEXT = 49
    CONSENSUS_PERSON = 50
    CONSENSUS_LINEAR = 51
    # Cosines of learned embeddings.
    NEWEST_LEARNED_SIMILARITY = 52
    OLDER_LEARNED_SIMILARITY = 53
    OVERALL_LEARNED_SIMILARITY = 54  # With the leading items and the past together.
    PREVIOUS_LEARNED_SIMILARITY = 55
    # The columns of `outcome_stats`. Rates are square roots.
    CART_RATE = 56
    PURCHASE_RATE = 57
    RETURN_RATE = 58  # Of its visits, those by a person who had visited it in an earlier session.
    REPURCHASE_RATE = 59
    PRICE_QUANTILE = 60
    AGE = 61  # Since its first click.
    NEWEST_COUNT = 62  # Decays faster than LATEST_COUNT.
    EXIT_RATE = 63
    # The candidate's Feature Matrix cell. All are 0 unless the session contains the candidate.
    CELL_CONTIGUITY = 64  # Positive for every session item.
    CELL_IS_NEWEST = 65
    CELL_CLICK_RECENCY = 66
    CELL_RANK_RECENCY = 67
    CELL_REPETITION = 68
    CELL_EARLINESS = 69
    CELL_ATTENTION = 70
    CELL_INTENT = 71


class PastFeature(IntEnum):
    """The inputs that relate one candidate to the person's past. All are 0 without a past."""

    # Fourth roots of the weighted mean of each channel, over the past's source items.
    NEXT = 0
    LATER = 1
    TOGETHER = 2
    EARLIER = 3
    RECENT = 4
    TWO_HOPS = 5
    THREE_HOPS = 6
    CONTENT = 7
    LEARNED = 8
    TEXT = 9
    PERSON = 10
    LINEAR = 11
    # Fourth roots of the maximum of each affinity channel.
    MAX_LEARNED = 12
    MAX_TEXT = 13
    MAX_PERSON = 14
    MAX_LINEAR = 15
    # Similarities to the mean of the source items.
    LEARNED_SIMILARITY = 16
    PROPERTY_SIMILARITY = 17
    PURCHASED_PROPERTY_SIMILARITY = 18
    FACTOR_SCORE = 19
    # The person's visits to the candidate itself.
    IS_VISITED = 20
    IS_LATEST = 21
    RANK_RECENCY = 22
    SESSION_RECENCY = 23
    RECENCY_IN_SESSION = 24
    AGE = 25
    HITS = 26
    SESSION_REPETITION = 27
    SESSION_FRACTION = 28
    SHORT_TERM_COUNT = 29
    LONG_TERM_COUNT = 30
    SCORE = 31
    RELATIVE_SCORE = 32
    WAS_CARTED = 33
    WAS_PURCHASED = 34
    LATEST_INTENT = 35


class ContextFeature(IntEnum):
    """The inputs that all candidates of a query share."""

    INVERSE_LENGTH = 0
    SHORTNESS = 1
    DISTINCT_ITEM_FRACTION = 2
    NARROWNESS = 3  # Decreases with the number of distinct items.
    TOP_CLUSTER_SIMILARITY = 4
    NEWEST_REPETITION = 5
    NEWEST_INTENT = 6
    NEWEST_PREDICTABILITY = 7  # How strongly the older items predict the newest.
    # The newest item's `item_stats`.
    NEWEST_SESSION_COUNT = 8
    NEWEST_RECENT_COUNT = 9
    NEWEST_LATEST_COUNT = 10
    NEWEST_REPEAT_RATE = 11
    NEWEST_REVISIT_RATE = 12
    NEWEST_ENTRY_RATE = 13
    NEWEST_SHORT_TERM_COUNT = 14
    NEWEST_LONG_TERM_COUNT = 15
    PREVIOUS_REPETITION = 16  # The previous item is the second newest.
    NEWEST_CONTIGUITY = 17
    # Fractions of the session's items: older ones with consecutive, and with scattered, repeats.
    REPEATED_FRACTION = 18
    REVISITED_FRACTION = 19
    # Statistics of the candidates after the session's items, with which those compete.
    MAX_RETRIEVAL_SCORE = 20
    MEAN_NEWEST_EMBEDDING_SIMILARITY = 21
    MEAN_OLDER_EMBEDDING_SIMILARITY = 22
    FIRST_CANDIDATE_OLDER_SIMILARITY = 23  # Usually the newest item's, to the older items.
    PREVIOUS_ATTENTION = 24
    PREVIOUS_RECENCY = 25
    # The first columns of the newest item's `outcome_stats`.
    NEWEST_CART_RATE = 26
    NEWEST_PURCHASE_RATE = 27
    NEWEST_RETURN_RATE = 28
    NEWEST_REPURCHASE_RATE = 29
    NEWEST_PRICE_QUANTILE = 30
    COHERENCE = 31  # The cosine of the newest and the older items' learned embeddings.
    # Means over all candidates.
    MEAN_NEWEST_LEARNED_SIMILARITY = 32
    MEAN_OLDER_LEARNED_SIMILARITY = 33
    MEAN_OVERALL_LEARNED_SIMILARITY = 34
    MEAN_PREVIOUS_LEARNED_SIMILARITY = 35
    # The person's past. All are 0 without one.
    HAS_PAST = 36
    PAST_SHORTNESS = 37
    PAST_NARROWNESS = 38
    PAST_ITEM_COUNT = 39
    PAST_DISTINCT_FRACTION = 40
    PAST_HAS_PURCHASE = 41
    PAST_RECENCY = 42
    PAST_MIN_AGE = 43
    PAST_MAX_AGE = 44
    NEWEST_IS_PAST = 45
    NEWEST_PAST_LEARNED_SIMILARITY = 46
    NEWEST_PAST_PROPERTY_SIMILARITY = 47


class Affinity(IntEnum):
    """The channels of a wish-list entry that do not come from counting within sessions."""

    LEARNED = 0  # The probability of the other item under the learned embeddings.
    TEXT = 1  # The fourth power of the cosine of their catalog tokens.
    PERSON = 2  # The probability that a person who visited the item ever visited the other.
    LINEAR = 3  # The coefficient in an item-to-item regression over long customer records.


N_AFFINITIES = len(Affinity)
N_LEARNED_DIMENSIONS = 64
N_FACTORS = 32
N_OUTCOME_STATS = CandidateFeature.CELL_CONTIGUITY - CandidateFeature.CART_RATE
N_FEATURES = len(CandidateFeature)
N_PAST_FEATURES = len(PastFeature)
"""Half of N_FEATURES, so that one offset locates a candidate's row of either kind."""
N_CONTEXT = len(ContextFeature)
N_DENSE_FEATURES = CandidateFeature.CELL_CONTIGUITY.value
"""The candidate features from this index on are 0 unless the session contains the candidate."""
