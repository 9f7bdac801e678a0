"""The device of the tests marked `gpu`. A dry run runs them on the CPU, with simulated CUDA graphs."""

import os

DRY_RUN_VARIABLE = "S2FAST_TEST_REHEARSAL"
IS_DRY_RUN = DRY_RUN_VARIABLE in os.environ
GPU = "cpu" if IS_DRY_RUN else "cuda"
KERNEL_PROVIDER = "cpp" if IS_DRY_RUN else "triton"
