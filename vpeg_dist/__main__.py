"""Run the `vpeg` command as `python -m vpeg_dist`."""

from vpeg_dist.cli import main

raise SystemExit(main())
