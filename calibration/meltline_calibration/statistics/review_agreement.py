"""Statistics of manual review: agreement between reviewers, and the true size of a class from a random audit.

An audit is the review of a random sample of the particles that a model assigned to one class (the population).
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence

_TAIL_PROBABILITY = 0.025


def compute_cohens_kappa(first_labels: Sequence[Hashable], second_labels: Sequence[Hashable]) -> float | None:
    """Return Cohen's kappa of two reviewers, or None if both gave every item the same single label."""
    item_count = len(first_labels)
    first_counts = Counter(first_labels)
    second_counts = Counter(second_labels)
    expected_agreement = sum(first_counts[label] * second_counts[label] for label in first_counts) / item_count**2
    observed_agreement = (
        sum(first == second for first, second in zip(first_labels, second_labels, strict=True)) / item_count
    )
    if expected_agreement >= 1:
        return None
    return (observed_agreement - expected_agreement) / (1 - expected_agreement)


def compute_true_count_interval(correct_count: int, audited_count: int, population_size: int) -> tuple[int, int]:
    """Return the exact hypergeometric 95 % limits of the number of correct labels in the population.

    The width shrinks to zero as `audited_count` approaches `population_size`.
    """
    from scipy.stats import hypergeom  # imported late: it takes 0.5 s, and only an audit needs it

    def is_above_lower_limit(true_count: int) -> bool:
        return bool(hypergeom.sf(correct_count - 1, population_size, true_count, audited_count) > _TAIL_PROBABILITY)

    def is_above_upper_limit(true_count: int) -> bool:
        return bool(hypergeom.cdf(correct_count, population_size, true_count, audited_count) <= _TAIL_PROBABILITY)

    possible_counts = range(correct_count, population_size - (audited_count - correct_count) + 1)
    start_index = bisect_left(possible_counts, True, key=is_above_lower_limit)
    stop_index = bisect_left(possible_counts, True, key=is_above_upper_limit)
    return possible_counts[start_index], possible_counts[stop_index - 1]
