"""Log records travel from a worker to the driver through the job's directory."""

import logging

import pytest

from vpeg_dist.distributed.worker_logs import export_worker_logs, relay_worker_logs
from vpeg_dist.storage.files import resolve_path


@pytest.mark.parametrize("directory_fixture", ["tmp_path", "s3_url"])
def test_worker_records_are_relayed_once_and_in_order(request, caplog, directory_fixture):
    job_directory = resolve_path(request.getfixturevalue(directory_fixture))
    relay_worker_logs(job_directory)  # The driver polls before any record exists.
    logger = logging.getLogger("vpeg_dist.test")
    with export_worker_logs(job_directory, rank=1):
        logger.debug("Progress: %d%%", 50)
        logger.warning("Second record.")
    caplog.clear()
    relay_worker_logs(job_directory)
    relay_worker_logs(job_directory)
    assert caplog.record_tuples == [
        (logger.name, logging.DEBUG, "[rank 1] Progress: 50%"),
        (logger.name, logging.WARNING, "[rank 1] Second record."),
    ]
