"""Lets `python -m orchestrator` stand for the `sweep` command."""

from orchestrator.cli import main

if __name__ == "__main__":
    main()
