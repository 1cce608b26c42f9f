"""Callbacks that log each record of `history` to TensorBoard or to MLflow."""

import importlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ps import SettingsError, StorageError
from ps.state.locations import resolve
from ps.state.progress import Record
from spark_jobs.report.records import numbers

_MLFLOW_REFUSES = re.compile(r"[^\w\-. /]")  # in a metric's name
_UNLOGGED = ("step", "worker_seconds")  # the x-axis; and what grows with the number of workers


class TensorBoard:
    """Writes event files into `log_dir`."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        _require("TensorBoard", "tensorboard")
        if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir):
            raise SettingsError(f"log_dir must be a path, not {log_dir!r}")
        self._log_dir = resolve(log_dir)
        self._name = os.fspath(log_dir)
        self._writer: Any = None
        self._step = 0

    def __call__(self, record: Record) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with _failing(f"TensorBoard's {self._name}"):
            if self._writer is None or record["step"] <= self._step:
                if self._writer:
                    self._writer.close()
                # Hides what an earlier fit logged from this step on, as this one does it again.
                self._writer = SummaryWriter(self._log_dir, purge_step=record["step"])
            for name, value in _scalars(record).items():
                self._writer.add_scalar(name, value, record["step"])
            self._writer.flush()
        self._step = record["step"]


class MLflow:
    """Logs to the run `run_id`, else to the active run, else to a new one."""

    def __init__(
        self,
        *,
        experiment: str | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
        tracking_uri: str | None = None,
    ) -> None:
        self._mlflow = _require("MLflow", "mlflow")
        for value in (experiment, run_name, run_id, tracking_uri):
            if value is not None and not (isinstance(value, str) and value):
                raise SettingsError(f"MLflow's arguments are strings, but one is {value!r}")
        if run_id and (experiment or run_name):
            raise SettingsError(
                "run_id names a run that exists, so leave out experiment and run_name"
            )
        self._experiment, self._run_name, self._tracking_uri = experiment, run_name, tracking_uri
        self._run_id = run_id
        self._is_ours = False
        self._step = 0
        if tracking_uri:
            with _failing("MLflow"):  # now, and not once training has begun
                self._mlflow.MlflowClient(tracking_uri)

    def __call__(self, record: Record) -> None:
        if self._is_ours and record["step"] <= self._step:  # another fit has begun
            self._run_id, self._is_ours = None, False
        self._step = record["step"]
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(_MLFLOW_REFUSES.sub("_", name), value, now, record["step"])
            for name, value in _scalars(record).items()
        ]
        with _failing("MLflow"):
            client = self._mlflow.MlflowClient(self._tracking_uri)
            run_id = self._run_id or self._active_run() or self._create_run(client)
            client.log_batch(run_id, metrics, synchronous=True)
            if self._is_ours:  # a callback is not told which record is the last
                client.set_terminated(run_id)

    def _active_run(self) -> str | None:
        if self._experiment or self._run_name or self._tracking_uri:
            return None
        active = self._mlflow.active_run()
        return active.info.run_id if active else None

    def _create_run(self, client: Any) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "psmesh")
        found = client.get_experiment_by_name(name)
        experiment_id = found.experiment_id if found else client.create_experiment(name)
        run_id: str = client.create_run(experiment_id, run_name=self._run_name).info.run_id
        self._run_id, self._is_ours = run_id, True
        return run_id


def _require(owner: str, library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise SettingsError(
            f"the {owner} callback cannot import {error.name or library}: "
            f"`pip install {library}` on the driver"
        ) from None


def _scalars(record: Mapping[str, Any]) -> dict[str, float]:
    logged = {key: value for key, value in record.items() if key not in _UNLOGGED}
    return dict(pair for key, value in logged.items() for pair in numbers(key, value))


@contextmanager
def _failing(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StorageError(f"cannot log to {where}: {error}") from error
