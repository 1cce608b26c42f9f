"""`report.html`: a run on one page, which needs no network and runs no script."""

from spark_jobs.report.page import FILE, render_report, write_report

__all__ = ["FILE", "render_report", "write_report"]
