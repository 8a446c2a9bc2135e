"""The `longtail` command: `app` declares the commands, and a module for each prints its results."""

from orchestrator.cli.entry import main

__all__ = ["main"]
