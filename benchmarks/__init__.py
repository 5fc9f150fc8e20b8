"""Benchmarks of speed, latency, memory and accuracy. `docs/performance.md` lists the timing and memory results."""
