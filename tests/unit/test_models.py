import pytest
import torch

from ps_models import CNN, MLP, LogisticRegression


@pytest.mark.parametrize("model", [MLP([784, 16, 10], 0.1), CNN(), LogisticRegression(784, 10)])
def test_rows_may_be_flat_or_images(model):
    images = torch.rand(5, 1, 28, 28)
    assert model.eval()(images).shape == (5, 10)
    assert torch.equal(model(images), model(images.flatten(1)))
