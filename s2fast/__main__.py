import sys

from s2fast.cli import main

sys.exit(main())
