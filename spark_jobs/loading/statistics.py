"""On the driver: learns how to encode columns, from the training rows alone."""

import logging

from msgspec.structs import replace
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from ps import DataError
from spark_jobs.columns import encoding
from spark_jobs.columns.encoding import Category, Date, Encoder
from spark_jobs.columns.inputs import Inputs
from spark_jobs.columns.names import alias
from spark_jobs.failures import plain_spark_errors

log = logging.getLogger("psmesh")


def with_encodings(inputs: Inputs, rows: DataFrame, keeps: bool) -> Inputs:
    """`rows` has the selected columns. It takes a pass for the numbers, and one for the texts.

    A fit that `keeps` another's encoding only says which categories that lacks.
    """
    blank = {
        alias(key, index): encoder
        for key, each in inputs.items()
        for index, encoder in enumerate(each.encoding)
    }
    if not blank:
        return inputs
    with plain_spark_errors():
        learnt = _learn(blank, rows)
    if keeps:
        _tell_new_categories(inputs, learnt)
        return inputs
    found = dict(inputs)
    for key, each in inputs.items():
        if encoders := tuple(learnt[alias(key, i)] for i in range(len(each.encoding))):
            found[key] = replace(each, encoding=encoders)
            pairs = zip(each.columns, encoders, strict=True)
            if idle := [name for name, e in pairs if isinstance(e, Category) and not e.values]:
                log.warning(
                    "no value of %s is common enough for a category of its own, so the model "
                    "learns nothing from it. Ids suit ps.Embedding(None, ...), and text a collate",
                    ", ".join(map(repr, idle)),
                )
    return found


def _tell_new_categories(inputs: Inputs, learnt: dict[str, Encoder]) -> None:
    for key, each in inputs.items():
        for index, old in enumerate(each.encoding):
            now = learnt[alias(key, index)]
            if not isinstance(old, Category) or not isinstance(now, Category):
                continue
            if new := sorted(set(now.values) - set(old.values)):
                log.warning(
                    "column %r has common values that the encoding of init_from lacks, and that so "
                    "count as rare: %d, such as %a. Only a run without init_from learns them",
                    *(each.columns[index], len(new), new[0][:60]),
                )


def _learn(blank: dict[str, Encoder], rows: DataFrame) -> dict[str, Encoder]:
    texts = [name for name, encoder in blank.items() if isinstance(encoder, Category)]
    sums = ["count(*) AS rows"]
    for name in blank:
        if name in texts:
            gaps = ", ".join(f"'{each}'" for each in encoding.GAPS)
            sums.append(f"count_if(trim({name}) NOT IN ({gaps})) AS {name}")
        else:
            x = f"if(abs({name}) < double('inf'), {name}, NULL)"
            parts = f"count({x}), avg({x}), stddev_pop({x}), count_if({x} % 86400 != 0)"
            sums.append(f"struct({parts}) AS {name}")
    (total,) = rows.selectExpr(*sums).collect()
    if not total.rows:
        raise DataError("the training data has no rows")
    counts = _commonest(rows, texts)
    learnt: dict[str, Encoder] = {}
    for name, encoder in blank.items():
        if isinstance(encoder, Category):
            gaps = total.rows - total[name]
            learnt[name] = encoding.learn_category(counts[name], total.rows, gaps)
            continue
        count, mean, spread, timed = total[name]
        mean, scale = encoding.rounded(mean, spread)
        number = replace(encoder, mean=mean, scale=scale, flagged=count < total.rows)
        learnt[name] = replace(number, timed=timed > 0) if isinstance(number, Date) else number
    return learnt


def _commonest(rows: DataFrame, names: list[str]) -> dict[str, list[tuple[str, int]]]:
    found: dict[str, list[tuple[str, int]]] = {name: [] for name in names}
    if names:
        cells = rows.select(F.posexplode(F.array(*map(F.trim, names))).alias("place", "value"))
        counts = cells.where(~F.col("value").isin(*encoding.GAPS)).groupBy("place", "value").count()
        rank = F.row_number().over(Window.partitionBy("place").orderBy(F.desc("count"), "value"))
        ranked = counts.where(F.col("count") > 1).withColumn("rank", rank)
        for place, value, count, _ in ranked.where(f"rank <= {encoding.MOST_CATEGORIES}").collect():
            found[names[place]].append((value, count))
    return found
