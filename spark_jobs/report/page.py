"""Filling the page. The template escapes every value, so users' text stays text."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jinja2
from rich.filesize import decimal

from ps import MeshError
from ps.state.journal import Entries
from ps.state.progress import Record, returned
from ps.state.storage import Folder
from spark_jobs.report import charts
from spark_jobs.report.diagram import draw_mesh
from spark_jobs.report.phases import PHASES, mean_bar, worker_bars
from spark_jobs.report.records import number, read_records, total
from spark_jobs.report.units import duration, figure

FILE = "report.html"


def write_report(folder: Folder) -> None:
    """Writes the report at the end of a fit, whose result must not be lost if that fails."""
    try:
        folder.write(FILE, render_report(folder), durable=False)
    except MeshError as error:
        logging.getLogger("psmesh").warning("there is no %s: %s", FILE, error)


def render_report(folder: Folder) -> bytes:
    """From the run's `metrics.jsonl` and, if it has one, its `run.json`."""
    records, entries = read_records(folder), Entries.read(folder)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "duration": duration, "size": decimal}
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    curves, workers = charts.Charts(records), worker_bars(records, entries.nodes)
    page = template.render(
        name=folder.label.rpartition("/")[2],
        folder=folder.label,
        scores=_scores(returned(records)),
        best=number(records[-1].get("best_step")),
        totals=_totals(records),
        score_charts=list(curves.scores()),
        speed_charts=list(curves.speeds()),
        plot=charts,
        phases=PHASES,
        mean=mean_bar(records),
        workers=workers,
        busiest=sorted(workers, key=lambda bar: bar.share("waiting")),
        entries=entries,
        diagram=draw_mesh(entries),
        recovered=[record for record in records if record.get("recoveries")],
    )
    return page.encode(errors="replace")


def _scores(record: Record) -> dict[str, str]:
    scores = {k: number(v) for k, v in record.items() if k == "loss" or k.startswith("val_")}
    return {name: figure(value) for name, value in scores.items() if value is not None}


def _totals(records: Sequence[Record]) -> dict[str, str]:
    seconds = total(records, "seconds")
    totals = {
        "epochs": figure(number(records[-1].get("epoch")) or 0),
        "steps": figure(total(records, "steps")),
        "time in steps": duration(seconds),
        "rows a second": figure(total(records, "rows") / seconds if seconds else 0),
        "exchanged": decimal(int(total(records, "bytes_sent"))),
        "in snapshots": decimal(int(total(records, "snapshot_bytes"))),
        "recoveries": figure(total(records, "recoveries")),
    }
    if skipped := number(records[-1].get("skipped")):
        totals["invalid rows skipped"] = figure(skipped)
    return totals
