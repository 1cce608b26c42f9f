"""Callbacks that see the weights, stop the run, or keep state."""

import pytest

from ps import SettingsError
from tests.support.faults import Saboteur, fragile, kill
from tests.support.mesh import EAGER, assert_same_bits, classes, mlp, recoveries, train


def test_a_callback_gets_the_weights_of_each_record(tmp_path):
    models, handles = [], []

    def keep(record, run):
        models.append(run.model())
        handles.append(run)

    job = {"epochs": 3, "pace": EAGER}
    fitted = train(fragile(Saboteur(tmp_path, {10: kill})), classes(), callbacks=[keep], **job)
    assert (len(models), recoveries(fitted)) == (3, 1)
    assert_same_bits(models[1], train(fragile(), classes(), epochs=2).model)
    assert_same_bits(models[2], fitted.model)
    with pytest.raises(SettingsError, match="only while the callback"):
        handles[0].model()


def test_a_run_that_a_callback_stops_is_finished_until_it_gets_more_epochs(tmp_path):
    def stop(record, run):
        if record["step"] == 4:
            run.stop()

    job = {"validate_every": 2, "run_dir": tmp_path, "callbacks": [stop]}
    stopped = train(mlp(), classes(), epochs=2, **job)
    assert_same_bits(stopped.model, train(mlp(), classes(), max_steps=4).model)
    assert train(mlp(), classes(), epochs=2, **job).history == stopped.history
    assert train(mlp(), classes(), epochs=3, **job).history[-1]["step"] == 21


class Epochs:
    def __init__(self, fails_at=None):
        self.heard, self.fails_at = [], fails_at

    def __call__(self, record):
        if record["epoch"] == self.fails_at:
            raise KeyError("struck")
        self.heard.append(record["epoch"])

    def state_dict(self):
        return {"heard": self.heard}

    def load_state_dict(self, state):
        self.heard = state["heard"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_callback_with_state_hears_each_record_of_a_run_once(tmp_path, checkpointed):
    others = [lambda record, run: None] * checkpointed  # so the record is stored before it is heard
    train(mlp(), classes(), run_dir=tmp_path, callbacks=[Epochs()])
    with pytest.raises(KeyError, match="struck"):
        train(mlp(), classes(), epochs=5, run_dir=tmp_path, callbacks=[Epochs(4), *others])
    train(mlp(), classes(), epochs=5, run_dir=tmp_path, callbacks=[last := Epochs()])
    assert last.heard == [1, 2, 3, 4, 5]


def test_state_that_cannot_be_stored_is_refused_at_the_start():
    callback = Epochs()
    callback.heard = {1}
    with pytest.raises(SettingsError, match="cannot store a set"):
        train(mlp(), classes(), callbacks=[callback])


@pytest.mark.parametrize("callback", [lambda: None, lambda a, b, c: None])
def test_a_callback_with_other_arguments_is_refused(callback):
    with pytest.raises(SettingsError, match=r"takes \(record\) or \(record, run\)"):
        train(mlp(), classes(), callbacks=[callback])
