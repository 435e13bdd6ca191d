"""`python -m octavo` is the `octavo` command."""

import runpy

runpy.run_module("octavo.services.cli.app", run_name="__main__")
