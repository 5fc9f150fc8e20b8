"""The loss of the scheduler is reported in one line, whichever Dask call fails first."""

import contextlib
import logging

import pytest

from meltline.cluster.connection import connect_to_scheduler
from meltline_core.errors import PipelineError
from tests.helpers.dask_cluster import LocalDaskCluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(LocalDaskCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


@pytest.mark.parametrize("logger_name", ["tornado.application", "asyncio", "distributed.client"])
def test_dask_background_errors_are_logged_at_debug_level(cluster, caplog, logger_name):
    caplog.set_level(logging.DEBUG, "meltline")
    with connect_to_scheduler(cluster.address):
        caplog.clear()
        logging.getLogger(logger_name).critical("callback failed", exc_info=OSError("stream is closed"))
    records = [record for record in caplog.records if "callback failed" in record.getMessage()]
    assert [record.levelname for record in records] == ["DEBUG"]


def test_any_error_is_reported_as_lost_scheduler_if_scheduler_is_unreachable(cluster, monkeypatch):
    async def refuse_connection(**_):
        raise ConnectionRefusedError

    with (
        pytest.raises(PipelineError, match="is lost; run the same command again"),
        connect_to_scheduler(cluster.address) as client,
    ):
        monkeypatch.setattr(client.scheduler, "identity", refuse_connection, raising=False)
        assert client.status == "running"
        raise OSError("Timed out trying to connect")


def test_error_propagates_unchanged_if_scheduler_is_reachable(cluster):
    with pytest.raises(ZeroDivisionError), connect_to_scheduler(cluster.address):
        raise ZeroDivisionError
