"""Tracks the tasks that the source has taken from the input and the recorder has not yet acknowledged as committed.

The source is the process that reads the input, and the recorder writes the run file. A task is a group of work items
for one worker, and a work item is a frame, an image, a range of rows or a window of a slide.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from meltline.pipeline.file_loader import read_file_signatures
from meltline_core.schema.work_items import WorkItemGroup
from meltline_drivers.discovery.directory_listing import FileSignature

MAX_FAILURE_COUNT = 3
"""After this many worker failures, an item is sent without its files, so that the worker rejects them."""
REPEATED_FAILURE_REASON = f"it crashed or stalled a worker {MAX_FAILURE_COUNT} times"

_MAX_TOTAL_FAILURE_COUNT = 2 * MAX_FAILURE_COUNT
"""An item that makes workers fail even without its files is rejected as a whole after this many failures."""
_WINDOW_TASKS = 12
_WINDOW_TASKS_PER_WORKER = 5
"""The window holds the tasks that no worker holds. It must cover the time that the recorder takes for two commits."""
_WINDOW_BYTES = 96 << 20
_WINDOW_BYTES_PER_WORKER = 16 << 20
"""Limits the file contents of completed tasks, which are kept for a retry until the tasks are acknowledged."""
_MAX_DEFERRED_TASKS = 2000
_DEFERRED_CHECKS_PER_CALL = 50
_UNREACHABLE_RETRY_DELAY_S = 0.5


@dataclass(eq=False)
class Task:
    """A group of items for one worker, with the state of its retries."""

    work: WorkItemGroup
    is_final: bool
    """Whether a damaged file is rejected. Otherwise its item is deferred."""
    failure_count: int = 0
    """The number of worker crashes and hangs that are attributed to its single item."""
    completed_s: float = 0.0
    """The monotonic time at which its worker reported completion, or 0."""
    file_signatures: list[FileSignature | None] | None = None
    """The signatures of its files at the last check, which change when a file does. None before the first check."""
    last_change_s: float = 0.0
    """The monotonic time at which its files last changed or were found unreachable, or 0."""
    is_unreachable: bool = False
    needs_reload: bool = False
    """Whether its single item was damaged, and its file must be read again before the next attempt."""
    pending_item_starts: set[int] = field(default_factory=set)
    """The `WorkItem.start` of each of its items that is neither acknowledged nor moved to another task."""

    @cached_property
    def content_bytes(self) -> int:
        """The size of the file contents that it keeps in memory."""
        return sum(len(content) for content in self.work.file_contents if content)

    @property
    def rejection_reason(self) -> str:
        """Why its files must not be sent to a worker again, or an empty string."""
        return REPEATED_FAILURE_REASON if self.failure_count >= MAX_FAILURE_COUNT else ""


class InFlightTasks:
    """Tracks each task until all its items are acknowledged.

    An active task is queued, assigned to a worker, or completed. A deferred task waits until its damaged files change
    or its directory is reachable again.
    """

    def __init__(self, damaged_file_timeout_s: float) -> None:
        self._damaged_file_timeout_s = damaged_file_timeout_s
        self._task_by_item: dict[tuple[int, int], Task] = {}
        """The key is the sample key and the `WorkItem.start`."""
        self._active_tasks: set[Task] = set()
        self._queued_tasks: deque[Task] = deque()
        self._deferred_tasks: deque[Task] = deque()
        self.acknowledged_count = 0

    @property
    def item_count(self) -> int:
        """The number of unacknowledged items."""
        return len(self._task_by_item)

    @property
    def is_idle(self) -> bool:
        """Whether no task is active. There may be deferred tasks."""
        return not self._active_tasks

    def has_item(self, sample_key: int, item_start: int) -> bool:
        """Return whether the item belongs to an active or deferred task."""
        return (sample_key, item_start) in self._task_by_item

    def has_capacity(self, worker_count: int, assigned_count: int) -> bool:
        """Return whether a new task may be added, while `worker_count` workers hold `assigned_count` tasks."""
        completed_bytes = sum(task.content_bytes for task in self._active_tasks if task.completed_s)
        return (
            len(self._active_tasks) - assigned_count < _WINDOW_TASKS + _WINDOW_TASKS_PER_WORKER * worker_count
            and completed_bytes < _WINDOW_BYTES + _WINDOW_BYTES_PER_WORKER * worker_count
            and len(self._deferred_tasks) < _MAX_DEFERRED_TASKS
        )

    def list_pending_paths(self) -> list[Path]:
        """Return the path of each item of every remaining task."""
        tasks = set(self._task_by_item.values())
        return [Path(task.work.sample.folder, item.name) for task in tasks for item in task.work.items]

    def activate_task(self, task: Task) -> None:
        """Track `task` as active. The caller dispatches it."""
        self._register_items(task)
        self._active_tasks.add(task)

    def pop_queued_task(self) -> Task | None:
        """Return the oldest queued task that still has unacknowledged items, or None."""
        while self._queued_tasks:
            task = self._queued_tasks.popleft()
            if task.pending_item_starts:
                return task
        return None

    def remove_task(self, task: Task) -> None:
        """Forget `task`, whose items were never committed."""
        for item_start in list(task.pending_item_starts):
            del self._task_by_item[task.work.sample.key, item_start]
            self._close_item(task, item_start)

    def acknowledge_item(self, sample_key: int, item_start: int) -> None:
        """Forget an item that the recorder has committed. A repeated acknowledgement is ignored."""
        if task := self._task_by_item.pop((sample_key, item_start), None):
            self.acknowledged_count += 1
            self._close_item(task, item_start)

    def mark_completed(self, task: Task, unready_indices: list[int], now_s: float) -> None:
        """Record that a worker has completed `task`, and defer each item in `unready_indices` as a separate task."""
        task.completed_s = now_s
        if not unready_indices:
            return
        single_item_groups = task.work.split_by_item()
        for index in unready_indices:
            work = single_item_groups[index]
            item_start = work.items[0].start
            if item_start not in task.pending_item_starts:
                continue
            self._close_item(task, item_start)
            deferred_task = Task(
                replace(work, file_contents=()),
                is_final=False,
                failure_count=task.failure_count,
                file_signatures=task.file_signatures,
                last_change_s=task.last_change_s,
                needs_reload=work.kind != "windows",
            )
            self._register_items(deferred_task)
            self._deferred_tasks.append(deferred_task)

    def mark_unreachable(self, task: Task, now_s: float) -> None:
        """Defer `task`, because its directory cannot be read."""
        task.is_unreachable = True
        task.last_change_s = now_s
        self._active_tasks.discard(task)
        self._deferred_tasks.append(task)

    def retry_task(self, task: Task, is_suspect: bool = False) -> None:
        """Queue the unacknowledged items of `task` again.

        If `is_suspect`, the task may have made a worker fail. Its items are then queued as separate tasks, so that
        the next failure is attributed to a single item.
        """
        self._active_tasks.discard(task)
        item_count = len(task.work.items)
        failure_count = task.failure_count
        if is_suspect and item_count == 1:
            failure_count += 1
        must_split = is_suspect or len(task.pending_item_starts) != item_count
        groups = task.work.split_by_item() if must_split else [task.work]
        is_final = task.is_final or failure_count >= MAX_FAILURE_COUNT
        for work in groups:
            if work.items[0].start not in task.pending_item_starts:
                continue
            if failure_count >= _MAX_TOTAL_FAILURE_COUNT:
                work = WorkItemGroup(work.sample, "rejected", [work.items[0]._replace(reason=REPEATED_FAILURE_REASON)])
            needs_reload = task.needs_reload and work.kind != "rejected"
            self._queue_task(Task(work, is_final, failure_count, needs_reload=needs_reload))
        task.pending_item_starts = set()

    def retry_completed_before(self, time_s: float) -> None:
        """Queue each task again that was completed before `time_s` and is still unacknowledged."""
        overdue_tasks = [task for task in self._active_tasks if 0 < task.completed_s < time_s]
        for task in overdue_tasks:
            self.retry_task(task)

    def poll_deferred_tasks(self, now_s: float, resolve_directory: Callable[[WorkItemGroup], WorkItemGroup]) -> None:
        """Check the next few deferred tasks, and queue those that are due for another attempt."""
        for _ in range(min(len(self._deferred_tasks), _DEFERRED_CHECKS_PER_CALL)):
            task = self._deferred_tasks.popleft()
            if task.is_unreachable:
                self._poll_unreachable_task(task, now_s)
            else:
                self._poll_damaged_task(task, read_file_signatures(resolve_directory(task.work)), now_s)

    def finalise_deferred_tasks(self, is_stable: Callable[[WorkItemGroup], bool]) -> None:
        """Queue a final attempt of each damaged item for which `is_stable` holds. The others stay pending."""
        stable_tasks = [task for task in self._deferred_tasks if not task.is_unreachable and is_stable(task.work)]
        for task in stable_tasks:
            self._deferred_tasks.remove(task)
            task.is_final = True
            self._queue_task(task)

    def _poll_unreachable_task(self, task: Task, now_s: float) -> None:
        if now_s - task.last_change_s >= _UNREACHABLE_RETRY_DELAY_S:
            task.is_final = task.work.kind == "rejected"
            self.retry_task(task)
        else:
            self._deferred_tasks.append(task)

    def _poll_damaged_task(self, task: Task, file_signatures: list[FileSignature | None], now_s: float) -> None:
        """Queue `task` if its files have changed, or as final if they have been unchanged for the whole timeout."""
        if file_signatures != task.file_signatures:
            task.file_signatures = file_signatures
            task.last_change_s = now_s
            self._queue_task(task)
            return
        task.is_final = now_s - task.last_change_s >= self._damaged_file_timeout_s
        if task.is_final:
            self._queue_task(task)
        else:
            self._deferred_tasks.append(task)

    def _queue_task(self, task: Task) -> None:
        self.activate_task(task)
        self._queued_tasks.append(task)

    def _register_items(self, task: Task) -> None:
        task.pending_item_starts = {item.start for item in task.work.items}
        for item_start in task.pending_item_starts:
            self._task_by_item[task.work.sample.key, item_start] = task

    def _close_item(self, task: Task, item_start: int) -> None:
        task.pending_item_starts.discard(item_start)
        if not task.pending_item_starts:
            self._active_tasks.discard(task)
            if task in self._deferred_tasks:
                self._deferred_tasks.remove(task)
