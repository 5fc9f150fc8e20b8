"""Test the limits on the tasks that workers have completed and the recorder has not acknowledged."""

from unittest import mock

import pytest

from meltline.pipeline.in_flight import InFlightTasks, Task
from meltline_core.schema.work_items import WorkItem, WorkItemGroup


@pytest.mark.parametrize(
    ("worker_count", "file_bytes", "expected_count"), [(2, 1 << 20, 22), (14, 1 << 20, 82), (2, 16 << 20, 8)]
)
def test_window_is_limited_in_tasks_and_bytes(worker_count, file_bytes, expected_count):
    tasks = InFlightTasks(damaged_file_timeout_s=1)
    content = bytes(file_bytes)
    while tasks.has_capacity(worker_count, assigned_count=0) and tasks.item_count < 1000:
        item = WorkItem("a.tif", tasks.item_count, tasks.item_count + 1)
        task = Task(WorkItemGroup(mock.Mock(key=1), "frames", [item], file_contents=[content]), is_final=True)
        tasks.activate_task(task)
        tasks.mark_completed(task, [], now_s=1)
    assert tasks.item_count == expected_count
    tasks.acknowledge_item(1, 0)
    assert tasks.has_capacity(worker_count, assigned_count=0)
