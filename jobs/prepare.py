#!/usr/bin/env python
"""`vpeg prepare` as a Ray job. It takes the same arguments."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The code that was submitted.

from vpeg_dist.cli import main

sys.exit(main(["prepare", *sys.argv[1:]]))
