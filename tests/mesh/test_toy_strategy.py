"""A new strategy takes one file, and one entry in `STRATEGIES`."""

from dataclasses import dataclass

import torch

from ps.mesh import STRATEGIES
from ps.messages import Push
from ps.strategies.strategy import Pusher, Strategy
from tests.support.mesh import assert_close, classes, mlp, plain, sgd, train


@dataclass(frozen=True)
class SignSGD(Strategy):
    """Each worker pushes the signs of its gradient."""

    name = "signs"

    def pusher(self, context):
        return SignPusher(context)


class SignPusher(Pusher):
    def push(self, gradient, step, leg):
        self.replica.backward(gradient.loss, None)
        for parameter in self.replica.parameters:
            parameter.grad.sign_()
        self.replica.backward_and_push(None, Push(0, step, gradient.weight))


def test_a_toy_strategy_trains(monkeypatch):
    def sgd_on_signs(model):
        for parameter in model.parameters():
            parameter.register_hook(torch.sign)
        return sgd(model)

    monkeypatch.setitem(STRATEGIES, SignSGD.name, SignSGD)
    job = {"mesh": {"mode": "signs", "servers": 1}, "optimizer": sgd}
    assert_close(
        train(mlp(), classes(), 1, **job).model, plain(mlp(), classes(), 1, optimizer=sgd_on_signs)
    )
    first, *_, last = train(mlp(), classes(), 2, epochs=3, **job).history
    assert last["loss"] < first["loss"]
