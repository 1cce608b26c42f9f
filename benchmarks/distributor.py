"""The peer on Spark: TorchDistributor with its own DataFrame loader, around tuned DDP."""

import os
from pathlib import Path

import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame

from ps_models import MLP

SIZES = [784, 256, 128, 10]
ROWS, WORKERS, BATCH_SIZE, LEARNING_RATE = 60_000, 2, 256, 2e-3


def train(rows: DataFrame, epochs: int, checkpoint=None, on_step=None, loaders: int = 0) -> dict:
    """Returns the weights. With `checkpoint`, it saves there each epoch and resumes from there.

    Its default is one loader process. With no spare core, loading in line is faster.
    """

    def on_worker():
        import torch.distributed as dist
        from pyspark.ml.torch.distributor import _get_spark_partition_data_loader

        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo")
        model = MLP(SIZES)
        optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
        done = 0
        if checkpoint and Path(checkpoint).exists():
            done, weights, state = torch.load(checkpoint)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        loader = _get_spark_partition_data_loader(ROWS // WORKERS, BATCH_SIZE // WORKERS, loaders)
        for epoch in range(done, epochs):
            for features, label in loader:
                if on_step and dist.get_rank() == 1:
                    on_step(epoch)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(wrapped(features), label).backward()
                optimizer.step()
            if checkpoint and dist.get_rank() == 0:
                torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), checkpoint)
        dist.destroy_process_group()
        return model.state_dict()

    if rows.rdd.getNumPartitions() != WORKERS:
        rows = rows.repartition(WORKERS)
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=False, use_gpu=False)
    return distributor._train_on_dataframe(on_worker, rows)
