"""Callbacks that log a run's records and curves to TensorBoard or to MLflow."""

import importlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ps import SettingsError, StorageError
from ps.state.locations import resolve
from ps.state.progress import Record
from spark_jobs.report.records import numbers

_MLFLOW_REFUSES = re.compile(r"[^\w\-. /]")  # in a metric's name
_UNLOGGED = ("step", "worker_seconds")  # the x-axis; and what grows with the number of workers


class _Tracker:
    _latest = 0, False  # the step that it last logged, and whether that closed a record

    def __call__(self, record: Record) -> None:
        self._log([record], is_record=True)

    def log_steps(self, points: Sequence[Record]) -> None:
        """Logs the curves within an epoch, as `step_loss`, `step_lr` and `step_grad_norm`."""
        self._log(
            [{k if k == "step" else f"step_{k}": v for k, v in p.items()} for p in points], False
        )

    def _log(self, records: Sequence[Record], is_record: bool) -> None:
        restarts = (records[0]["step"], is_record) <= self._latest
        self._latest = records[-1]["step"], is_record
        self._write(records, restarts)

    def _write(self, records: Sequence[Record], restarts: bool) -> None:
        """`restarts` says that another fit has begun."""
        raise NotImplementedError


class TensorBoard(_Tracker):
    """Writes event files into `log_dir`."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        _require("TensorBoard", "tensorboard")
        if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir):
            raise SettingsError(f"log_dir must be a path, not {log_dir!r}")
        self._log_dir = resolve(log_dir)
        self._name = os.fspath(log_dir)
        self._writer: Any = None

    def _write(self, records: Sequence[Record], restarts: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with _failing(f"TensorBoard's {self._name}"):
            if self._writer is None or restarts:
                if self._writer:
                    self._writer.close()
                # Hides what an earlier fit logged from this step on, as this one does it again.
                self._writer = SummaryWriter(self._log_dir, purge_step=records[0]["step"])
            for record in records:
                for name, value in _scalars(record).items():
                    self._writer.add_scalar(name, value, record["step"])
            self._writer.flush()


class MLflow(_Tracker):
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
        if tracking_uri:
            with _failing("MLflow"):  # now, and not once training has begun
                self._mlflow.MlflowClient(tracking_uri)

    def _write(self, records: Sequence[Record], restarts: bool) -> None:
        if self._is_ours and restarts:
            self._run_id, self._is_ours = None, False
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(_MLFLOW_REFUSES.sub("_", name), value, now, record["step"])
            for record in records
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
