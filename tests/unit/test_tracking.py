"""Against the real libraries."""

import json
import sys

import pytest

from ps import SettingsError, StorageError
from spark_jobs import MLflow, TensorBoard
from tests.support.spark import ROOT

REAL = json.loads((ROOT / "tests/fixtures/format-1/metrics.jsonl").read_text())
MORE = {"val_top@2": [0.25, 0.5], "val_auc": float("nan"), "worker_seconds": [{"data": 1.0}]}


def record(step, loss):
    return {**REAL, **MORE, "step": step, "loss": loss}


def test_tensorboard_shows_each_step_once_though_a_fit_went_back(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    first, resumed = TensorBoard(tmp_path), TensorBoard(tmp_path)
    for step in (4, 8, 12):
        first(record(step, 1.0))
    resumed(record(8, 0.5))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(4, 1), (8, 0.5)]
    assert set(events.Tags()["scalars"]) == {*REAL, "val_top@2/0", "val_top@2/1"}


def test_a_log_dir_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot log to TensorBoard's"):
        TensorBoard(tmp_path / "file/tb")(record(4, 1.0))


@pytest.mark.slow  # MLflow takes many seconds to lay out a store
def test_mlflow_logs_to_a_new_run_a_named_one_or_the_active_one(tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.chdir(tmp_path)
    import mlflow

    client = mlflow.MlflowClient(uri)

    def losses(run):
        return [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")]

    new = MLflow(experiment="nets", run_name="first", tracking_uri=uri)
    new(record(4, 1.0))
    new(record(8, 0.5))
    (run,) = client.search_runs([client.get_experiment_by_name("nets").experiment_id])
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert set(run.data.metrics) == {*REAL, "val_top_2/0", "val_top_2/1"}
    MLflow(run_id=run.info.run_id)(record(12, 0.25))
    assert losses(run) == [(4, 1), (8, 0.5), (12, 0.25)]
    with mlflow.start_run() as active:
        MLflow()(record(4, 2.0))
        assert client.get_run(active.info.run_id).info.status == "RUNNING"
    assert losses(active) == [(4, 2)]
    resumed = MLflow(experiment="nets", tracking_uri=uri)
    for epochs in "12":
        resumed.log_settings({"epochs": epochs})
        resumed.load_state_dict(new.state_dict())
        resumed(record(12 + int(epochs), 0.1))
    data = client.get_run(run.info.run_id).data
    assert (len(losses(run)), data.params["epochs"], data.tags["epochs"]) == (5, "1", "2")
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_EXPERIMENT_ID", "")  # so that it is put back
        patch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
        chosen = mlflow.set_experiment("chosen")
        MLflow()(record(4, 3.0))
    assert list(map(losses, client.search_runs([chosen.experiment_id]))) == [[(4, 3)]]
    with pytest.raises(StorageError, match="absent not found"):
        MLflow(run_id="absent")(record(4, 1.0))
    with pytest.raises(SettingsError, match="leave out experiment"):
        MLflow(run_id="a", experiment="b")


@pytest.mark.parametrize(
    ("library", "make"), [("tensorboard", lambda: TensorBoard("tb")), ("mlflow", MLflow)]
)
def test_a_missing_library_is_named_at_once(monkeypatch, library, make):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SettingsError, match=f"pip install {library}"):
        make()
