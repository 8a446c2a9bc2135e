"""`python -m orchestrator` is `longtail`, for where only the source is at hand."""

from orchestrator.cli.entry import main

main()
