"""The JSON objects with which the review API groups particles and teaches a model. Their keys are public."""

from typing import TypedDict

from meltline.review.responses import ParticleCard
from meltline_results import Json


class GroupMembers(TypedDict):
    """Some members of a group of similar particles."""

    particles: list[ParticleCard]


class ParticleGroup(GroupMembers):
    """A group of similar particles, with its first members."""

    key: str
    count: int
    """The estimated number of the run's particles in the group."""
    sampled_count: int
    """The number of members that can be shown."""
    size_range_um: list[float] | None
    """The 5th and 95th percentiles of their diameters."""


class GroupList(TypedDict):
    """Groups, those of the largest particles first."""

    groups: list[ParticleGroup]


class TaskProgress(TypedDict):
    """The number of finished rows among `total`."""

    finished: int
    total: int


class ModelEntry(TypedDict):
    """A model that has labelled the run. `name` is None for a run that was recorded without a classifier."""

    name: str | None
    directory: str
    """Where a taught model is saved for other runs; empty if it is not."""


class TeachingStatus(TypedDict):
    """The labels so far, the models of the run, and the counts of the current one."""

    embedding: TaskProgress
    embedding_error: str
    task: TaskProgress | None
    """The progress of a model that this server is fitting or applying."""
    label_counts: dict[str, int]
    """The number of usable labels by class."""
    min_labels: int
    """The number of labels below which a class is not taught."""
    models: list[ModelEntry]
    """The model that recorded the run, followed by those that were applied to it."""
    model_index: int
    revision: int
    """The number of times that the current model has changed."""
    counts: dict[str, int]
    """The counted particles by class, as in the summary."""
    count_audit: Json | None
    """As in the summary."""
    is_rolled_over: bool
    """Whether this is a finished file of a melt line, whose model no later particle gets."""


class ClassPreview(TypedDict):
    """One class under a model that is not applied yet. A value is None if the class lacks it."""

    class_name: str
    labels: int | None
    precision: float | None
    recall: float | None
    current_count: int | None
    new_count: int | None


class ModelPreview(TypedDict):
    """A model that was fitted to the labels so far, and what it would change."""

    key: str
    name: str
    classes: list[ClassPreview]
    is_estimate: bool
    """Whether the new counts are estimated from a sample of the particles."""
    notes: list[str]
