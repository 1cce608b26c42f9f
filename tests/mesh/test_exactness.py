"""Plain PyTorch is the oracle."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from ps import SettingsError
from tests.support.mesh import (
    Rows,
    assert_close,
    assert_same_bits,
    classes,
    mlp,
    plain,
    sgd,
    train,
    values,
)


def adamw_with_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "lr": 3e-3}]
    return optim.AdamW(groups, lr=1e-2, weight_decay=0)


def adafactor(model):
    return optim.Adafactor(model.parameters(), lr=0.02)


class Normalised(optim.Optimizer):
    """Looks across tensors, and keeps a count in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] += 1
        norm = torch.cat([p.grad.flatten() for p in group["params"]]).norm()
        for p in group["params"]:
            p -= group["lr"] / group["count"] ** 0.5 * p.grad / norm


def normalised(model):
    return Normalised(model.parameters())


def check(model, rows, workers=2, tolerance=2e-5, oracle=None, **settings):
    settings.setdefault("optimizer", sgd)
    fitted = train(model, rows, workers, **settings)
    shared = {k: v for k, v in settings.items() if k not in ("loss", "micro_batch_size", "mesh")}
    expected = plain(model, rows, workers, **shared, **({"loss": oracle} if oracle else {}))
    assert_close(fitted.model, expected, tolerance)
    moved = zip(model.parameters(), expected.parameters(), strict=True)
    assert not all(torch.allclose(old, new) for old, new in moved)
    return fitted


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("optimizer", [sgd, adamw_with_groups, adafactor, normalised])
def test_weights_match_one_process(workers, optimizer):
    check(mlp(), classes(), workers, optimizer=optimizer, epochs=2)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_one_full_batch_matches_a_loop_that_knows_nothing_of_us(workers):
    rows, model = classes(), mlp()
    fitted = train(model, rows, workers, optimizer=sgd, batch_size=200, epochs=3)
    optimizer, losses = sgd(model), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.tensor(rows["features"])), torch.tensor(rows["label"]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert_close(fitted.model, model)
    assert [record["loss"] for record in fitted.history] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    "name", ["Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop"]
)
def test_each_element_wise_optimizer_runs_on_slices(name):
    extra = {"initial_accumulator_value": 0.5} if name == "Adagrad" else {}
    check(mlp(), classes(), optimizer=lambda m: getattr(optim, name)(m.parameters(), **extra))


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="needs torch 2.9")
def test_a_list_of_optimizers():
    def optimizers(model):
        matrices = [p for p in model.parameters() if p.dim() == 2]
        rest = [p for p in model.parameters() if p.dim() != 2]
        return [optim.Muon(matrices, lr=0.01), optim.AdamW(rest)]

    # Muon computes in bfloat16, which magnifies a last-bit difference in the gradient.
    check(mlp(), classes(), optimizer=optimizers, tolerance=2e-3)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o, steps: lr_scheduler.OneCycleLR(o, 0.05, total_steps=steps),
        lambda o, steps: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, steps)], [4]
        ),
    ],
)
def test_schedulers_step_every_step(scheduler):
    check(mlp(), classes(), optimizer=adamw_with_groups, scheduler=scheduler, epochs=2)


def test_a_plateau_scheduler_steps_every_epoch():
    def plateau(optimizer, steps):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)

    def by_hand(optimizer, steps):  # 7 steps an epoch; the second is the first not to improve
        return lr_scheduler.MultiStepLR(optimizer, [14, 21], gamma=0.5)

    rows = Rows(classes(), validation=classes(seed=1))
    fitted = train(mlp(), rows, optimizer=sgd, scheduler=plateau, epochs=4)
    assert_close(fitted.model, plain(mlp(), rows, optimizer=sgd, scheduler=by_hand, epochs=4))


@pytest.mark.parametrize("workers", [1, 4])
def test_clipping_uses_the_norm_of_the_whole_gradient(workers):
    clipped = check(mlp(), classes(), workers, clip_norm=0.1)
    unclipped = plain(mlp(), classes(), workers, optimizer=sgd)
    assert not torch.allclose(clipped.model[0].weight, unclipped[0].weight, atol=1e-3)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 5])
def test_class_weights_and_ignored_rows_under_accumulation(micro_batch_size):
    rows = classes()
    rows["label"][::3] = -1
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 5.0]), ignore_index=-1)
    check(
        mlp(),
        rows,
        4,
        loss=loss,
        micro_batch_size=micro_batch_size,
        oracle=lambda output, batch: loss(output, batch["label"]),
    )


def test_a_forward_pass_never_exceeds_the_micro_batch():
    def refuse_large(layer, inputs):
        assert len(inputs[0]) <= 5

    model = mlp()
    model.register_forward_pre_hook(refuse_large)
    rows = Rows(classes(), validation=classes(seed=1))
    assert train(model, rows, micro_batch_size=5).history[0]["rows"] == 200


@pytest.mark.parametrize(
    "loss",
    ["cross_entropy", lambda output, label: F.cross_entropy(output, label, reduction="none")],
)
def test_row_weights(loss):
    def oracle(output, batch):
        each = F.cross_entropy(output, batch["label"], reduction="none")
        return (each * batch["weight"]).sum() / batch["weight"].sum()

    rows = {**classes(), "weight": (np.arange(200) % 5).astype(np.float32)}
    check(mlp(), rows, loss=loss, oracle=oracle, micro_batch_size=7)


def test_row_weights_with_ignored_positions():
    def oracle(output, batch):
        each = F.cross_entropy(output, batch["label"], reduction="none")
        weights = batch["weight"][:, None] * (batch["label"] != -100)
        return (each * weights).sum() / weights.sum()

    rows = classes()
    rows["label"] = np.where(rows["features"][:, :4] > 0.5, -100, rows["label"][:, None])
    rows["weight"] = (1 + np.arange(200) % 5).astype(np.float32)
    check(nn.Sequential(mlp(12), nn.Unflatten(1, (3, 4))), rows, oracle=oracle)


def test_a_subclass_of_a_torch_loss_has_its_own_mean():
    class Focal(nn.CrossEntropyLoss):
        def forward(self, output, label):
            return F.cross_entropy(output, label, self.weight, reduction="none").square().mean()

    loss = Focal(torch.tensor([0.1, 0.5, 1.0]))
    check(mlp(), classes(), 4, loss=loss, oracle=lambda o, b: loss(o, b["label"]))


def test_a_parametrized_layer():
    check(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(12, 3))), classes())


def test_a_loss_that_gives_a_sum_and_a_count():
    def loss(output, label):
        return F.cross_entropy(output, label, ignore_index=0, reduction="sum"), (label != 0).sum()

    check(mlp(), classes(), loss=loss, oracle=lambda o, b: torch.div(*loss(o, b["label"])))


def test_a_summed_loss_sums_over_the_whole_batch():
    loss = nn.CrossEntropyLoss(reduction="sum")
    optimizer = lambda m: optim.SGD(m.parameters(), lr=0.01)  # noqa: E731
    check(mlp(), classes(), loss=loss, optimizer=optimizer, oracle=lambda o, b: loss(o, b["label"]))


@pytest.mark.parametrize(
    "loss",
    [
        "mse",
        nn.MSELoss(),
        lambda output, label: ((output - label) ** 2).mean(),
        lambda output, label: ((output[:, 0] - label) ** 2).mean(),
        lambda output, label: F.mse_loss(output, label.unsqueeze(1)),
        lambda output, label: ((output[:, 0] - label.type_as(output)) ** 2).mean(),
        lambda output, label: F.mse_loss(output, label.to(output)),
        F.mse_loss,
    ],
)
def test_a_single_output_is_matched_with_flat_labels(loss):
    check(mlp(1), values(), loss=loss, oracle=lambda o, b: F.mse_loss(o[:, 0], b["label"]))


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.first = nn.Linear(12, 12)
        self.second = nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(5, 5)
        self.rare = nn.Linear(12, 3)
        self.head = nn.Linear(12, 3)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        hidden = self.second(self.first(self.frozen(x)).tanh())
        logits = self.head(hidden) * self.temperature
        rare = x[:, :1] > 2  # in some batches on no worker, and in others on one
        return logits + rare * self.rare(hidden) if rare.any() else logits


@pytest.mark.parametrize("workers", [1, 4])
def test_frozen_tied_unused_and_sometimes_used_parameters(workers):
    model = Tangled()
    fitted = check(model, classes(), workers, optimizer=adamw_with_groups, epochs=2).model
    assert fitted.second.weight is fitted.first.weight
    assert_same_bits(fitted.unused, model.unused)
    assert_same_bits(fitted.frozen, model.frozen)


def test_frozen_parameters_do_not_travel():
    model = nn.Sequential(nn.Linear(12, 4096).requires_grad_(False), nn.Linear(4096, 3))
    (record,) = train(model, classes()).history
    exchanged = 2 * (4096 * 3 + 3) * 4 * record["steps"]
    assert exchanged < record["bytes_sent"] < 1.02 * exchanged


class Wide(nn.Module):
    """Large enough that its shards are pushed while backward still needs the weights."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(12, 1100), nn.Linear(1100, 3)
        self.middle = nn.Linear(1100, 1100)
        self.reentrant = reentrant

    def forward(self, x):
        hidden = self.first(x).tanh() @ self.middle.weight.detach()
        for _ in range(2):
            hidden = checkpoint(self.middle, hidden, use_reentrant=bool(self.reentrant)).tanh()
        return self.last(hidden)


def test_pushes_that_overlap_backward():
    check(Wide(), classes(), micro_batch_size=9)


def test_without_overlap_a_model_may_read_its_weights_unseen():
    class Threaded(Wide):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                size = pool.submit(lambda: self.first.weight.detach().norm()).result()
            return super().forward(x) / size

    check(Threaded(reentrant=True), classes(), mesh={"overlap": False})


def test_a_gradient_that_comes_twice_is_refused_rather_than_halved():
    with pytest.raises(SettingsError, match="use_reentrant=False"):
        train(Wide(reentrant=True), classes())


def test_double_precision_and_mixed_types():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.double_part, self.single_part = mlp(8).double(), nn.Linear(8, 3)

        def forward(self, x):
            return self.single_part(self.double_part(x.double()).float())

    check(Mixed(), classes(), optimizer=adamw_with_groups)


@pytest.mark.parametrize("sizes", [(1000, 33, 1), (0, 2, 0, 1)])
def test_uneven_partitions(sizes):
    fitted = check(mlp(), Rows(classes(sum(sizes)), sizes=sizes), len(sizes), epochs=2)
    assert [record["rows"] for record in fitted.history] == [sum(sizes)] * 2


def test_a_server_may_own_nothing():
    model = nn.Linear(12, 1, bias=False)
    check(model, values(), 3, loss="l1", oracle=lambda o, b: F.l1_loss(o[:, 0], b["label"]))


def test_the_same_seed_gives_the_same_bits_and_leaves_the_model_alone():
    model = mlp(3, nn.BatchNorm1d(32), nn.Dropout(0.3))
    before = copy.deepcopy(model)
    first, second, other = (train(model, classes(), 3, epochs=2, seed=s) for s in (1, 1, 2))
    assert_same_bits(first.model, second.model)
    assert [r["loss"] for r in first.history] == [r["loss"] for r in second.history]
    assert not torch.equal(first.model[0].weight, other.model[0].weight)
    assert_same_bits(model, before)


@pytest.mark.parametrize("sizes", [(200, 200), (393, 7), (399, 1, 0)])
def test_batch_norm_ends_with_the_statistics_of_the_data(sizes):
    columns = classes(400)
    columns["features"] = columns["features"] * 2 + 5
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 3))
    norm = train(model, Rows(columns, sizes=sizes), len(sizes), epochs=5).model[0]
    assert norm.running_mean.tolist() == pytest.approx([5] * 12, abs=0.5)
    assert norm.running_var.tolist() == pytest.approx([4] * 12, abs=1.2)
    assert norm.num_batches_tracked == 5 * 13
