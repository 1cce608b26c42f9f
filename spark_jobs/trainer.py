"""The trainer: a model and a DataFrame in, a `Result` out."""

import inspect
import signal
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from msgspec.structs import replace
from pyspark.sql import DataFrame
from torch import nn

from ps import Mesh, SettingsError, checks
from ps.errors import Interrupted
from ps.fit import fit
from ps.modules import build_model
from ps.recipe import Recipe, default_optimizer
from ps.state.progress import Record
from ps.state.run import check_resume, open_run
from ps.worker.forward import float_type
from ps.worker.losses import Objective
from ps.worker.metrics import name_metrics
from spark_jobs.columns import select
from spark_jobs.columns.decode import Decoder
from spark_jobs.columns.inputs import Inputs
from spark_jobs.display import Display
from spark_jobs.launch.launcher import SparkLauncher
from spark_jobs.result import Result
from spark_jobs.scoring import saved
from spark_jobs.scoring.builders import Builder


class Trainer:
    """Trains a PyTorch model on a DataFrame. docs/reference.md describes each argument."""

    def __init__(
        self,
        *,
        model: nn.Module | Callable[[], nn.Module],
        loss: str | Callable[..., Any],
        optimizer: Callable[[nn.Module], Any] = default_optimizer,
        scheduler: Callable[[Any, int], Any] | None = None,
        features: select.Names = "features",
        label: select.Names = "label",
        weight: str | None = None,
        batch_size: int = 256,
        micro_batch_size: int | None = None,
        epochs: int = 1,
        seed: int = 0,
        clip_norm: float | None = None,
        device: str = "auto",
        metrics: Sequence[Any] | Mapping[str, Any] | None = None,
        callbacks: Sequence[Callable[[Record], object]] | None = None,
        on_invalid: str = "error",
        run_dir: str | PathLike[str] | None = None,
        resume: str = "auto",
        mesh: Mesh | None = None,
        **unknown: object,
    ) -> None:
        checks.keywords("Trainer", unknown, SETTINGS)
        self._roles = {"features": features, "label": label}
        if weight is not None:
            self._roles["weight"] = weight
        for role, names in self._roles.items():
            select.check_names(role, names)
        self._callbacks = () if callbacks is None else callbacks
        if not isinstance(self._callbacks, list | tuple) or not all(map(callable, self._callbacks)):
            raise SettingsError(f"callbacks must be a list of functions, not {callbacks!r}")
        self._skip_invalid = checks.one_of("on_invalid", on_invalid, ("error", "skip")) == "skip"
        check_resume(resume, run_dir)
        self._run_dir = run_dir
        self._resume = resume
        self._builder = Builder.of(model)
        label_name = label if isinstance(label, str) else ", ".join(label)
        self._recipe = Recipe(
            model=build_model(model, seed),
            objective=Objective(loss, label_name, weighted=weight is not None),
            optimizer=default_optimizer if optimizer is None else optimizer,
            scheduler=scheduler,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            epochs=epochs,
            seed=seed,
            clip_norm=clip_norm,
            device=device,
            metrics=() if metrics is None else metrics,
            mesh=Mesh() if mesh is None else mesh,
        )

    def fit(self, df: DataFrame, validation: DataFrame | float | None = None) -> Result:
        """Train on `df`. `validation` is a DataFrame, or the fraction of `df` to hold out."""
        recipe = self._recipe
        inputs = self._describe(df, validation)
        rows = select.tagged_rows(df, validation, inputs, recipe.seed)
        decoder = Decoder(inputs, self._skip_invalid)
        launcher = SparkLauncher(rows, decoder, recipe.mesh, recipe.batch_size)
        identity = recipe.identity()
        if self._builder and self._builder.arguments:
            identity["set of model arguments"] = repr(sorted(self._builder.arguments.items()))
        try:
            with (
                open_run(self._run_dir, identity) as run,
                Display(recipe.epochs, self._callbacks) as display,
            ):
                validates = validation is not None
                fitted = fit(
                    recipe, launcher, run, display, validates=validates, resume=self._resume
                )
                usage = saved.Usage(
                    {
                        role: replace(each, shape=fitted.shapes[role])
                        for role, each in inputs.items()
                    },
                    recipe.objective.outputs,
                    recipe.forward_rows,
                    self._skip_invalid,
                    recipe.device,
                    recipe.seed,
                )
                metrics = name_metrics(recipe.metrics, recipe.objective)
                trained = saved.Trained(
                    fitted.model, usage, recipe.objective, metrics, self._builder, fitted.history
                )
                if not run.temporary:
                    saved.save(trained, run.folder / "model")
        except Interrupted as stop:  # so that `except Exception` does not swallow a signal
            raise (KeyboardInterrupt if stop.number == signal.SIGINT else SystemExit)(
                str(stop)
            ) from None
        return Result(trained)

    def _describe(self, df: DataFrame, validation: DataFrame | float | None) -> Inputs:
        frames = [df]
        select.check_frame("the training data", df)
        if isinstance(validation, int | float):
            if not 0 < validation < 1:
                raise SettingsError(f"a validation fraction lies between 0 and 1, not {validation}")
        elif validation is not None:
            select.check_frame("validation", validation)
            frames.append(validation)
        doubles = float_type(self._recipe.model) == torch.float64
        inputs = select.describe_inputs(frames, self._roles, "float64" if doubles else "float32")
        if inputs["label"].classes is not None and self._recipe.objective.outputs == "values":
            raise SettingsError(
                f"column {str(inputs['label'])!r} holds strings, but the loss needs numbers"
            )
        return inputs


SETTINGS = [name for name in inspect.signature(Trainer).parameters if name != "unknown"]
