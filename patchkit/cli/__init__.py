"""The `patchkit` command. Each subcommand parses, calls one library function and renders the result.

Modules here import only click at the top, so that `--help` answers at once.
"""

import os

import click

from patchkit import __version__
from patchkit.cli import apply, erase, inspection, publish, scan
from patchkit.cli.common import Commands


@click.group(
    cls=Commands,
    commands=[*scan.COMMANDS, *erase.COMMANDS, *apply.COMMANDS, *inspection.COMMANDS, *publish.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="patchkit")
def main() -> None:
    """Remove knowledge from language models, and ship the removal as a small, verifiable patch.

    MODEL and PATCH are a directory, or a Hub id with an optional @revision.
    """
    # torch and transformers read these on import, which happens later. Huge pages reduce page faults on large tensors.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
