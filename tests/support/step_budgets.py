"""A result of `calibrate` with seeded weights, for tests that need no real fit."""

import random
from unittest import mock

from s2fast.guidance.forecast.forecaster import Forecaster
from s2fast.options import ForecastFit, Placement
from s2fast.pipelines.scheduler import SchedulerNoiseModel

DEFAULT_STEPS, FITTED_STEPS = (0, 1, 2, 4, 7), (0, 1, 3, 5, 6)


def make_placement(case):
    """Return a placement for the scheduler and the masks of `case`, whose call must run 8 steps."""
    set_mask_digest, digests = Forecaster.set_mask_digest, [""]
    is_compiled = "_s2fast" in vars(case.pipe)
    with mock.patch.object(Forecaster, "set_mask_digest", lambda *x: (digests.append(x[1]), set_mask_digest(*x))):
        (case if is_compiled else case.compile())(step_budget=FITTED_STEPS)
    rng = random.Random(0)

    def draw_weights():
        lengths = [0 if step in FITTED_STEPS else sum(x < step for x in FITTED_STEPS) for step in range(8)]
        return tuple(tuple(rng.uniform(-0.5, 1) for _ in range(length)) for length in lengths)

    scheduler = SchedulerNoiseModel(lambda: case.pipe.scheduler, None).get_scheduler_spec()
    return Placement(
        DEFAULT_STEPS,
        30.0,
        29.0,
        8,
        ForecastFit(FITTED_STEPS, 31.0, *scheduler, digests[-1], draw_weights(), draw_weights()),
    )
