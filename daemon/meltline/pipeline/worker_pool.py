"""The source's record of the connected workers and of the tasks that each one holds.

The source is the process that reads the input. A task is a group of its work items, such as frames, for one worker.
"""

from dataclasses import dataclass, field

from meltline.pipeline.file_loader import FileLoader
from meltline.pipeline.in_flight import Task

MAX_TASKS_PER_WORKER = 2
"""One task is in progress and one is queued, so that no worker waits for the source."""


@dataclass
class WorkerState:
    """The source's record of one worker and of the tasks that were sent to it."""

    identity: bytes
    tasks: dict[int, Task] = field(default_factory=dict)
    """The uncompleted tasks by id, in the order in which they were sent."""
    loader: FileLoader = field(default_factory=FileLoader)
    last_sample_key: int | None = None
    """The sample of its latest task."""
    is_disconnected: bool = False
    """Whether it has disconnected, and the supervisor has yet to report why."""

    @property
    def has_suspect_task(self) -> bool:
        """Whether one of its tasks has made a worker fail before."""
        return any(task.failure_count > 0 for task in self.tasks.values())


class WorkerPool:
    """Selects a worker for each task, and assigns the task ids."""

    def __init__(self) -> None:
        self._workers: dict[bytes, WorkerState] = {}
        self._last_task_id = 0

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def task_count(self) -> int:
        """The number of tasks that the workers hold."""
        return sum(len(worker.tasks) for worker in self._workers.values())

    def add_worker(self, identity: bytes) -> None:
        """Add a worker, unless it is already in the pool."""
        self._workers.setdefault(identity, WorkerState(identity))

    def remove_worker(self, identity: bytes) -> list[Task]:
        """Remove a worker and return its tasks, of which the first was in progress."""
        worker = self._workers.pop(identity, None)
        return list(worker.tasks.values()) if worker else []

    def find_available_worker(self) -> WorkerState | None:
        """Return the worker with the fewest tasks, or None if none can accept a task."""
        # A worker crash can lose the previous task's `TaskCompleted`. Queue no task behind a suspect one, so that
        # a crash is attributed to the right task.
        candidates = (
            worker for worker in self._workers.values() if not (worker.is_disconnected or worker.has_suspect_task)
        )
        worker = min(candidates, key=lambda candidate: len(candidate.tasks), default=None)
        return worker if worker and len(worker.tasks) < MAX_TASKS_PER_WORKER else None

    def find_worker_for_sample(self, sample_key: int) -> WorkerState | None:
        """Return a connected worker whose latest task belongs to `sample_key`, or None."""
        for worker in self._workers.values():
            if worker.last_sample_key == sample_key and not worker.is_disconnected:
                return worker
        return None

    def assign_task(self, worker: WorkerState, task: Task) -> int:
        """Record that `task` goes to `worker`, and return its new id."""
        self._last_task_id += 1
        worker.tasks[self._last_task_id] = task
        worker.last_sample_key = task.work.sample.key
        return self._last_task_id

    def pop_task(self, identity: bytes, task_id: int) -> Task | None:
        """Remove a task from its worker and return it. Return None if either has already been removed."""
        worker = self._workers.get(identity)
        return worker.tasks.pop(task_id, None) if worker else None
