"""Tests that oversized input is rejected before it exhausts memory."""

import json
import subprocess
import sys

from tests.helpers import oversized_inputs


def test_oversized_input_is_rejected_within_memory_limit(tmp_path):
    # -P, so that modules in the script's directory do not shadow installed packages.
    command = [sys.executable, "-P", oversized_inputs.__file__]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    error_messages = dict(map(json.loads, result.stdout.splitlines()))
    assert list(error_messages) == list(oversized_inputs.LIMIT_CASES)
    assert "CRC" in error_messages.pop("understated member")
    assert [message for message in error_messages.values() if "limit" not in message] == []
