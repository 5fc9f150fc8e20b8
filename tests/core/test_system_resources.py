"""Test that the cores and the memory follow the limits of cgroups of both versions."""

from unittest import mock

import pytest

from meltline_core.system_resources import read_available_memory_bytes, read_core_count

AVAILABLE_BYTES = 64_000_000_000
SERVICE_MEMBERSHIP = "0::/system.slice/meltline.service\n"


@pytest.mark.parametrize(
    ("membership", "texts_by_path", "expected_core_count", "expected_bytes"),
    [
        (None, {}, 16, AVAILABLE_BYTES),
        ("0::/\n", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, 16, AVAILABLE_BYTES),
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": "2000\n"}, 3, 2000),
        ("0::/\n", {"cpu.max": "6400000 100000\n", "memory.max": f"{2 * AVAILABLE_BYTES}\n"}, 16, AVAILABLE_BYTES),
        (
            SERVICE_MEMBERSHIP,
            {
                "system.slice/cpu.max": "50000 100000\n",
                "system.slice/meltline.service/cpu.max": "400000 100000\n",
                "system.slice/meltline.service/memory.high": "3000\n",
                "user.slice/memory.max": "1000\n",
            },
            1,
            3000,
        ),
        (
            "4:memory:/job\n1:cpu,cpuacct:/job\n",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "400000\n",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
                "memory/job/memory.limit_in_bytes": "5000\n",
            },
            4,
            5000,
        ),
    ],
)
def test_lowest_limit_applies(tmp_path, monkeypatch, membership, texts_by_path, expected_core_count, expected_bytes):
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(available=AVAILABLE_BYTES))
    texts_by_path = {f"sys/fs/cgroup/{path}": text for path, text in texts_by_path.items()}
    if membership:
        texts_by_path["proc/self/cgroup"] = membership
    for path, text in texts_by_path.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert read_core_count(tmp_path) == expected_core_count
    assert read_available_memory_bytes(tmp_path) == expected_bytes
