"""The summary of a complete grid: each setting's time, PSNR and gain over CFG, and the conclusion."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from s2fast.cli.commands.compare.conclusion import Conclusion, compute_conclusion
from s2fast.cli.commands.compare.gain import ScoreGain, compute_gain
from s2fast.cli.commands.compare.grid import Grid, Setting


@dataclass(frozen=True)
class SummaryRow:
    """The statistics of one setting. `seconds` is the median call time. CFG is `setting.cfg`."""

    setting: Setting
    seconds: float
    time_over_cfg: float
    psnr: float | None
    score: float | None
    gain: ScoreGain | None

    def format_columns(self) -> dict[str, str]:
        """Return the text of each column, by heading."""
        columns = {"Setting": self.setting.label}
        if self.score is not None:
            columns["Score"] = f"{self.score:.3f}"
            columns["Gain over CFG (95% interval)"] = self.gain.format_text() if self.gain else ""
        if self.psnr is not None:
            columns["PSNR to exact"] = f"{self.psnr:.1f} dB"
        else:
            columns["PSNR to exact"] = "exact" if self.setting.cfg else ""
        return columns | {"Seconds": f"{self.seconds:.3g}", "Time over CFG's": f"{self.time_over_cfg:.2f}×"}


@dataclass(frozen=True)
class Summary:
    rows: list[SummaryRow]
    conclusion: Conclusion

    def format_text(self) -> str:
        table = [list(self.rows[0].format_columns()), *(list(row.format_columns().values()) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, self.conclusion.format_text()])


def summarize_grid(grid: Grid) -> Summary:
    """Return the statistics of `grid`. They include scores only if every cell has one."""
    unscored_count = sum(cell.score is None for cell in grid.cells)
    rows = [
        SummaryRow(
            setting,
            seconds=setting.median_seconds,
            time_over_cfg=setting.median_seconds / (setting.cfg or setting).median_seconds,
            psnr=_compute_mean([cell.psnr for cell in setting.cells]),
            score=None if unscored_count else setting.mean_score,
            gain=compute_gain(setting, setting.cfg) if setting.cfg and not unscored_count else None,
        )
        for setting in grid.settings
    ]
    return Summary(rows, compute_conclusion(grid))


def _compute_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean, or None if any value is None."""
    return None if None in values else fmean(value or 0 for value in values)
