"""`python -m planner` is the `reshard` command."""

from planner.cli import main

main()
