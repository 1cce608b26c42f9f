"""Two towers with in-batch negatives, whose every row depends on the whole batch."""

import torch
from torch import nn
from torch.nn import functional as F

import ps
from tests.support.mesh import classes


def pairs(count):
    return {"features": classes(count)["features"]}


class Towers(nn.Module):
    def __init__(self, layer=None, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = (
            nn.Sequential(
                nn.Linear(6, width, bias=False),
                nn.SyncBatchNorm(width),
                nn.Tanh(),
                nn.Linear(width, width),
            )
            for _ in range(2)
        )
        self.layer = layer or nn.Identity()

    def forward(self, x):
        query, item = self.layer(x).chunk(2, 1)
        q, k = ps.all_gather(self.left(query)), ps.all_gather(self.right(item + query))
        ps.log("candidates", len(k))
        scores = F.normalize(q) @ F.normalize(k).T
        return F.cross_entropy(scores, torch.arange(len(q), device=q.device))
