"""Describe a run's models by name and hash, since a model keeps its name when its weights are replaced."""

from meltline_results.run_config import RunConfig

_HASH_DIGIT_COUNT = 8


def describe_models(config: RunConfig) -> str:
    """Return the name and abbreviated hash of each model of `config`, for a message that compares runs."""
    named_hashes = []
    if config.detector:
        named_hashes.append((config.detector.name, config.detector.sha256))
        named_hashes.append((config.detector.outliner, config.detector.outliner_sha256))
    if config.model:
        named_hashes.append((config.model.name, config.model.sha256))
    descriptions = [f"{name} (hash {_format_hash(sha256)})" for name, sha256 in dict.fromkeys(named_hashes) if sha256]
    return " and ".join(descriptions) or "no model"


def _format_hash(sha256: str) -> str:
    return "+".join(part[:_HASH_DIGIT_COUNT] for part in sha256.split("+"))
