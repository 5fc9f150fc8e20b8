"""A Dask cluster of separate processes on this computer's loopback interface."""

import contextlib
import json
import subprocess
import sys

import psutil

from tests.helpers.polling import wait_until

_LOOPBACK_ARGUMENTS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class LocalDaskCluster:
    """Starts with a scheduler and no workers. All processes run and log in `directory`."""

    def __init__(self, directory):
        self._directory = directory
        self.workers = []
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self._start_process("scheduler", "--port", 0, "--scheduler-file", scheduler_file)
        scheduler_json = wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text())
        self.address = json.loads(scheduler_json)["address"]

    def add_worker(self, thread_count=1, **popen_options):
        """Start a Dask worker, and return its process."""
        arguments = (self.address, "--no-nanny", "--nthreads", thread_count, "--local-directory", self._directory)
        worker = self._start_process("worker", *arguments, **popen_options)
        self.workers.append(worker)
        return worker

    def close(self):
        """Kill the workers and the scheduler."""
        for process in [*self.workers, self.scheduler]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()

    def _start_process(self, role, *arguments, **popen_options):
        with (self._directory / "log").open("a") as log:
            command = [sys.executable, "-m", "dask", role, *_LOOPBACK_ARGUMENTS, *map(str, arguments)]
            return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=self._directory, **popen_options)
