"""`diffusers serve` with S²-Guidance: python examples/serve.py MODEL [its other arguments]."""

import sys

import s2fast

s2fast.serve(sys.argv[1:], warmup=[{"prompt": "a warm-up"}], s2_scale=0.25)
