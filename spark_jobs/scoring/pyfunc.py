"""A saved model as an MLflow model. This module is its loader."""

import importlib.metadata
from pathlib import Path
from typing import Any

from spark_jobs.columns.inputs import of_role
from spark_jobs.result import Result, load


def save_for_mlflow(result: Result, folder: Path) -> Path:
    """Lays the model out in a new folder inside `folder`, and returns that."""
    import mlflow.pyfunc

    result.save(data := folder / "psmesh")
    versions = {name: importlib.metadata.version(name) for name in ("psmesh", "torch")}
    mlflow.pyfunc.save_model(
        made := folder / "model",
        loader_module=__name__,
        data_path=str(data),
        pip_requirements=[f"{name}=={v.partition('+')[0]}" for name, v in versions.items()],
    )
    return made


class _Predictor:
    def __init__(self, result: Result) -> None:
        self.result = result

    def predict(self, data: Any, params: object = None) -> Any:
        """The columns that `Result.predict` adds. Unnamed ones stand for the features, in order."""
        import pandas as pd

        frame = pd.DataFrame(data)
        features = of_role(self.result._trained.usage.inputs, "features").values()
        names = list(dict.fromkeys(name for each in features for name in each.columns))
        if list(map(str, frame.columns)) == list(map(str, range(frame.shape[1]))):
            if frame.shape[1] == len(names):
                frame = frame.set_axis(names, axis=1)
            elif len(names) == 1:  # a matrix, for one column of arrays
                frame = pd.DataFrame({names[0]: list(frame.to_numpy())}, frame.index)
        return self.result.predict(frame).iloc[:, frame.shape[1] :]


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(load(path))
