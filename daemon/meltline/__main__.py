"""Run the command line as `python -m meltline`."""

from meltline.cli.app import main

main()
