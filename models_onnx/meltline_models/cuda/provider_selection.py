"""Select the faster provider for each call of a network that gives the same outputs on both."""

from collections import Counter

from meltline_models.execution_providers import CPU_PROVIDER, CUDA_PROVIDER

_RETRY_INTERVAL_CALLS = 64
"""The slower provider is tried once in this many calls, because the load on a shared GPU changes."""
_SMOOTHING_WEIGHT = 0.25


class ProviderSelector:
    """Keeps each provider's recent time for a row, apart for each power of two of the row count."""

    def __init__(self) -> None:
        self._row_durations_s: dict[tuple[str, int], float] = {}
        self._call_counts: Counter[int] = Counter()

    def select_provider(self, row_count: int) -> str:
        """Return the provider for a call with `row_count` rows. One that has no measurement counts as the faster."""
        size_class = row_count.bit_length()
        self._call_counts[size_class] += 1
        faster, slower = sorted(
            (CUDA_PROVIDER, CPU_PROVIDER), key=lambda provider: self._row_durations_s.get((provider, size_class), 0)
        )
        return faster if self._call_counts[size_class] % _RETRY_INTERVAL_CALLS else slower

    def record_call(self, provider: str, row_count: int, duration_s: float) -> None:
        """Record the time that a call took, including any wait for the GPU."""
        key = (provider, row_count.bit_length())
        row_duration_s = duration_s / row_count
        previous_s = self._row_durations_s.get(key, row_duration_s)
        self._row_durations_s[key] = previous_s + _SMOOTHING_WEIGHT * (row_duration_s - previous_s)
