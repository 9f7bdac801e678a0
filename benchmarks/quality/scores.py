"""Statistics of a result entry, which has one experiment's settings and its scores for each seed."""

from statistics import mean, stdev


def summarize_metric(entry, metric):
    """Return the mean and the standard deviation of `metric` over the seeds."""
    return _compute_mean_and_stdev(
        [entry[metric]] if metric in entry else [scores[metric] for scores in entry["seeds"]]
    )


def summarize_difference(entry, baseline, metric="distance"):
    """Like `summarize_metric`, for per-seed differences. Both have the same noise, so most of the variance cancels."""
    return _compute_mean_and_stdev(
        [x[metric] - y[metric] for x, y in zip(entry["seeds"], baseline["seeds"], strict=True)]
    )


def find_matching_entry(entry, row):
    """Return the entry of `row` with the same λ and step count as `entry`, or None."""
    return next((x for x in row if (x["scale"], x["steps"]) == (entry["scale"], entry["steps"])), None)


def _compute_mean_and_stdev(values):
    return mean(values), stdev(values) if len(values) > 1 else 0.0
