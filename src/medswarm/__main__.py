"""Lets `python -m medswarm` stand in for the command."""

from medswarm.cli.main import command

if __name__ == "__main__":
    raise SystemExit(command())
