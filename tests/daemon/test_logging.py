"""Log records reach stderr, the systemd journal, the log file and a host program."""

import json
import logging
import os
import re
import subprocess
import sys
import textwrap

import pytest

import meltline
from tests.helpers.commands import MELTLINE_COMMAND, run_command
from tests.helpers.fault_injection import inject_code
from tests.helpers.files import write_pipeline_settings

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
LOGGING_SETUP_CODE = """
import logging, pathlib, sys
from meltline import logging_config
logging_config.configure_logging()
logging_config.add_log_file(pathlib.Path.cwd())
logger = logging.getLogger("meltline_results.example")
"""


def build_command(code):
    return [sys.executable, "-c", LOGGING_SETUP_CODE + textwrap.dedent(code)]


def run_program(directory, code):
    return subprocess.run(build_command(code), cwd=directory, capture_output=True, text=True, timeout=120, check=True)


@pytest.mark.parametrize("index", [0, 1, 3])
def test_verbose_is_accepted_at_any_position(tmp_path, index):
    arguments = ["models", "calibrate", "no-such-model", str(tmp_path), "-o", str(tmp_path / "model")]
    arguments.insert(index, "--verbose")
    result = run_command(*arguments)
    assert result.returncode == 2
    assert re.fullmatch(rf"{TIMESTAMP_PATTERN} ERROR meltline\.cli\.app\[\d+\]: .*no-such-model.*\n", result.stderr)


def test_verbose_output_leaves_json_intact(run_directory, tmp_path):
    result = run_command("process", run_directory, "-o", tmp_path / "run.h5", "--workers", 1, "--json", "--verbose")
    assert json.loads(result.stdout)["items"]["rejected"] == 0
    assert re.search(rf"^{TIMESTAMP_PATTERN} DEBUG .*: started the worker process", result.stderr, re.MULTILINE)


def test_destinations_filter_levels_and_replace_control_characters(tmp_path):
    result = run_program(tmp_path, r'logger.debug("a"); logger.info("b"); logger.warning("c\n\x1b[2Jd")')
    assert result.stderr == "meltline: c  [2Jd\n"
    lines = (tmp_path / "meltline.log").read_text().splitlines()
    assert [re.sub(rf"{TIMESTAMP_PATTERN} |\[\d+\]", "", line) for line in lines] == [
        "INFO meltline_results.example: b",
        "WARNING meltline_results.example: c  [2Jd",
    ]


@pytest.mark.parametrize(("inode_offset", "expected_prefix"), [(0, "<3>"), (1, "meltline: ")])
def test_journal_gets_priorities_only_if_it_is_stderr(tmp_path, inode_offset, expected_prefix):
    with (tmp_path / "stderr").open("w") as stderr:
        status = os.fstat(stderr.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino + inode_offset}"}
        subprocess.run(
            [*MELTLINE_COMMAND, "process", "missing", "-o", "a.h5"], stderr=stderr, env=environment, cwd=tmp_path
        )
    assert (tmp_path / "stderr").read_text() == f"{expected_prefix}missing does not exist\n"


def test_several_processes_rotate_one_file_without_losing_records(tmp_path):
    code = """
        logging_config.MAX_LOG_FILE_BYTES = 20_000
        for index in range(300):
            logger.info("%s-%d", sys.argv[1], index)
            logging.root.handlers[-1].flush()
    """
    processes = [subprocess.Popen([*build_command(code), name], cwd=tmp_path) for name in "abc"]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    paths = list(tmp_path.glob("meltline.log*"))
    messages = [line.rpartition(": ")[2] for path in paths for line in path.read_text().splitlines()]
    assert len(paths) >= 3
    assert sorted(messages) == sorted(f"{name}-{index}" for name in "abc" for index in range(300))


def test_oldest_log_files_are_deleted(tmp_path):
    run_program(tmp_path, 'logging_config.MAX_LOG_FILE_BYTES = 1\nfor index in range(9): logger.info("%d", index)')
    messages = {path.name: path.read_text()[-2] for path in tmp_path.iterdir()}
    assert messages == {f"meltline.log.{age}": str(9 - age) for age in range(1, 6)}


@pytest.mark.parametrize("fault", ["full", "hung"])
def test_failing_log_disk_does_not_affect_program(tmp_path, fault):
    if fault == "full":
        (tmp_path / "meltline.log").symlink_to("/dev/full")
    else:
        os.mkfifo(tmp_path / "meltline.log")  # Opening it blocks.
    result = run_program(tmp_path, 'for index in range(3): logger.error("%d", index)\nprint("done")')
    assert (result.stdout, result.stderr) == ("done\n", "meltline: 0\nmeltline: 1\nmeltline: 2\n")


def test_host_program_gets_child_records_and_keeps_its_configuration(run_directory, tmp_path, monkeypatch, caplog):
    code = f"""
        if not os.path.exists(marker := {str(tmp_path / "crashed")!r}):
            open(marker, "x").close()
            import meltline.pipeline.worker
            meltline.pipeline.worker.open_verified_models = lambda *_: 1 / 0
    """
    inject_code(monkeypatch, tmp_path, "worker", code)
    handlers = list(logging.root.handlers)
    level = logging.getLogger("meltline").level
    meltline.process(run_directory, tmp_path / "run.h5", settings=write_pipeline_settings(tmp_path, workers=1))
    failure, restart = caplog.records
    assert (failure.levelname, failure.getMessage()) == ("ERROR", "the worker process failed")
    assert "ZeroDivisionError" in failure.exc_text
    assert restart.getMessage().startswith(f"the worker process (pid {failure.process}) ended")
    assert (logging.root.handlers, logging.getLogger("meltline").level) == (handlers, level)
