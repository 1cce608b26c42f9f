import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def report_file(tmp_path_factory):
    """Where the simulated device reports, in every process that the tests start."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `make test-gpu-simulated`")
    path = tmp_path_factory.mktemp("gpu") / "reports"
    os.environ["SIMULATED_GPU_REPORTS"] = str(path)
    return path


@pytest.fixture(autouse=True)
def reports(report_file):
    """Takes what the simulated device has reported. Whatever is left over fails the test."""

    def take():
        lines = report_file.read_text().splitlines() if report_file.exists() else []
        report_file.unlink(missing_ok=True)
        return list(dict.fromkeys(lines))

    yield take
    assert not take()
