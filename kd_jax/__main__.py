import sys

from kd_jax.cli import main

sys.exit(main())
