#!/usr/bin/env python
"""Run `vpeg evaluate` as a Ray job, with the same arguments."""

import sys
from pathlib import Path

# Import the submitted working directory in preference to an installed copy of the package.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from vpeg_dist.cli import main

sys.exit(main(["evaluate", *sys.argv[1:]]))
