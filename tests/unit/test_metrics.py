"""Scores merged from uneven parts equal torchmetrics' over all rows."""

import pytest
import torch
import torchmetrics
from torchmetrics import functional as oracle

from ps.data.feed import Batch
from ps.step.forward import Forward
from ps.step.losses import Objective
from ps.step.metrics import Scores, name_metrics


def merged(loss, metrics, output, label):
    parts, metrics = [], name_metrics(metrics, Objective(loss))
    for rows in torch.arange(len(label)).split([50, 0, 1, 149]):
        scores = Scores(Objective(loss), metrics)
        for batch in rows.split(16) if len(rows) else ():
            rows = Batch(output[batch], label[batch], None, len(label[batch]))
            scores.add(Forward(torch.nn.Identity(), torch.device("cpu"))(rows))
        parts.append(scores.packed())
    scores = Scores(Objective(loss), metrics).merge(parts)
    del scores["loss"]
    return scores


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_many_classes():
    output, label = torch.randn(200, 4), torch.randint(4, (200,))
    task = {"task": "multiclass", "num_classes": 4}
    auc = oracle.auroc(output, label, **task).item()
    expected = {
        "accuracy": oracle.accuracy(output, label, **task).item(),
        "f1": oracle.f1_score(output, label, average="macro", **task).item(),
        "auc": auc,
        "multiclass_auroc": auc,
    }
    metrics = ["accuracy", "f1", "auc", torchmetrics.AUROC(**task)]
    assert merged("cross_entropy", metrics, output, label) == pytest.approx(expected, rel=1e-5)


def test_two_classes_with_tied_scores():
    output, label = torch.randn(200).round() + 0.5, torch.randint(2, (200,))
    names = {"accuracy": oracle.accuracy, "f1": oracle.f1_score, "auc": oracle.auroc}
    expected = {name: f(output, label, "binary").item() for name, f in names.items()}
    assert merged("bce", list(names), output[:, None], label) == pytest.approx(expected, rel=1e-5)


def test_regression():
    output, label = torch.randn(200), torch.randn(200)
    expected = {
        "rmse": oracle.mean_squared_error(output, label, squared=False).item(),
        "mae": oracle.mean_absolute_error(output, label).item(),
        "r": oracle.pearson_corrcoef(output, label).item(),
    }
    metrics = {"rmse": "rmse", "mae": "mae", "r": torchmetrics.PearsonCorrCoef()}
    assert merged("mse", metrics, output, label) == pytest.approx(expected, rel=1e-4)


def test_logits_are_scored_as_probabilities():
    output, label = torch.rand(200), torch.randint(2, (200,))  # they look like probabilities
    expected = {
        "mae": oracle.mean_absolute_error(output.sigmoid(), label).item(),
        "binary_accuracy": label.double().mean().item(),
    }
    metrics = ["mae", torchmetrics.Accuracy("binary")]
    assert merged("bce", metrics, output, label) == pytest.approx(expected, rel=1e-5)
