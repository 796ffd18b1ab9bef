"""The manual's plot shows the manual's figures."""

import runpy
from pathlib import Path


def test_the_plot_of_the_performance_page_is_current():
    plot = runpy.run_path(str(Path(__file__).parents[2] / "bench/plot.py"))
    drawn = plot["draw"](plot["read_table"](plot["PAGE"].read_text()))
    assert drawn == plot["PAGE"].with_suffix(".svg").read_text(), "run `python bench/plot.py`"
