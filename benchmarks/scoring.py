"""`result.predict` beside Spark's `predict_batch_udf`, on Fashion-MNIST's 60,000 rows, local[2].

Both give each row's probabilities. The rows are cached, and Python's workers are warm.
"""

import io
import time
from contextlib import redirect_stdout
from functools import partial

import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import ArrayType, FloatType

from benchmarks.compare import arguments, compare
from benchmarks.fresh import in_fresh_session
from ps_models import CNN, MLP
from spark_jobs import Trainer


def with_udf(model: torch.nn.Module, batch_size: int):
    def load():
        torch.set_num_threads(1)
        return torch.no_grad()(lambda rows: model(torch.from_numpy(rows)).softmax(1).numpy())

    kind = ArrayType(FloatType())
    udf = predict_batch_udf(
        load, return_type=kind, batch_size=batch_size, input_tensor_shapes=[[784]]
    )
    return lambda rows: rows.withColumn("probability", udf("features"))


def seconds(rows, predict) -> float:
    began = time.perf_counter()
    predict(rows).write.format("noop").mode("overwrite").save()
    return time.perf_counter() - began


def measure(rows, rounds: int) -> str:
    rows = rows.repartition(4).cache()
    with redirect_stdout(io.StringIO()) as report:
        for name, model in {"MLP 784-256-128-10": MLP((784, 256, 128, 10)), "CNN": CNN()}.items():
            result = Trainer(model=model, loss="cross_entropy").fit(rows.limit(2000))
            sides = {"psmesh": result.predict}
            sides |= {
                f"predict_batch_udf, {n} a batch": with_udf(result.model, n) for n in (1024, 256)
            }
            timed = {side: partial(seconds, rows, predict) for side, predict in sides.items()}
            for warm in timed.values():
                warm()
            compare(name, "s", timed, rounds)
    return report.getvalue()


if __name__ == "__main__":
    print(in_fresh_session(measure, arguments(__doc__, rounds=5).parse_args().rounds))
