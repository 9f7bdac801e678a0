"""Renders the HTML page of a comparison, which needs no server and no network."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

from s2fast.cli.commands.compare.grid import Cell, Grid
from s2fast.cli.commands.compare.summary import Summary
from s2fast.options import Options


def render_page(grid: Grid, summary: Summary | None, cell_paths: Mapping[Cell, Path | None], directory: Path) -> bytes:
    """Return the page, with links relative to `directory`. An incomplete grid has no `summary`."""
    from jinja2 import Environment, StrictUndefined

    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    urls = {cell: Path(os.path.relpath(path, directory)).as_posix() for cell, path in cell_paths.items() if path}
    all_rows = zip(*(setting.cells for setting in grid.settings), strict=True)
    rows = [row for row in all_rows if any(cell in urls for cell in row)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    html = environment.from_string(template).render(
        grid=grid, summary=summary, urls=urls, rows=rows, common_values=_get_common_values(grid)
    )
    return html.encode(errors="backslashreplace")


def _get_common_values(grid: Grid) -> dict[str, object]:
    """Return the pipeline arguments and non-default options that are not on an axis of `grid`."""
    setting = next(setting for setting in grid.settings if setting.options)
    assert setting.options is not None
    defaults = asdict(Options(preset=setting.options.preset))
    options = {name: value for name, value in asdict(setting.options).items() if value != defaults[name]}
    values = setting.arguments | options
    return {name: value for name, value in values.items() if value is not None and name not in setting.axis_values}
