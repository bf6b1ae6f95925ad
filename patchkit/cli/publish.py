"""`publish` and `keygen`."""

from pathlib import Path
from typing import Any

import click

from patchkit.cli.audit import audit
from patchkit.cli.common import PATH, emit_result, json_option


@click.command()
@click.argument("patch")
@click.argument("repository", metavar="REPO")
@click.option("--merged", is_flag=True, help="Publish the whole patched model instead of the patch.")
@click.option("--base", metavar="MODEL", help="The base's weights and licence, if not the ones that the patch pins.")
@click.option("--public", is_flag=True, help="Create a public repository, or allow publishing to one.")
@click.option(
    "--disclose-records",
    is_flag=True,
    help="Allow a private patch, or a model that holds one, in a public repository. It reveals the erased records.",
)
@click.option("--sign", type=PATH, metavar="KEY", help="Sign the provenance with a private key from `keygen`.")
@click.option("--unvalidated", is_flag=True, help="Allow a patch that has not passed. Its card says so at the top.")
@click.option("--tag", metavar="TAG", help="Tag this version. An existing tag is never moved.")
@click.option("--pull-request", is_flag=True, help="Open a pull request instead of committing to the main branch.")
@click.option("--replace", is_flag=True, help="Allow deleting or overwriting files that patchkit did not publish.")
@click.option("--squash", is_flag=True, help="With --merged, destroy earlier commits that hold other weights.")
@click.option("--license-file", type=PATH, metavar="FILE", help="A copy of the licence, if the base has none.")
@click.option("--templates", type=PATH, metavar="DIR", help="Card templates that override the built-in ones.")
@click.option("-o", "--output", type=PATH, metavar="DIR", help="Also write the uploaded files to this new directory.")
@click.option("--dry-run", is_flag=True, help="List every file that would be sent, and send nothing.")
@json_option
def publish(patch: str, repository: str, **options: Any) -> None:
    """Push a patch to the Hub as OWNER/NAME, with its card and provenance."""
    from patchkit.publishing import publish

    result = publish.publish(patch, repository, **options)
    emit_result(result.to_json(), str(result))


@click.command()
@click.argument("path", type=PATH)
@click.option(
    "--algorithm",
    type=click.Choice(["ed25519", "ecdsa-p256"]),
    default="ed25519",
    show_default=True,
    help="With an ecdsa-p256 key, `publish --sign` also writes model.sig, for OpenSSF's model-signing.",
)
@json_option
def keygen(path: Path, algorithm: str) -> None:
    """Create a signing key at PATH, and its public key at PATH.pub."""
    from patchkit.provenance import signing

    public_path = signing.keygen(path, algorithm=algorithm)
    key_id = signing.compute_key_id(signing.read_public_key(public_path))
    emit_result(
        {"private_key": path, "public_key": public_path, "key_id": key_id},
        f"Wrote {path}. Keep it secret, and give it to `patchkit publish --sign`.\n"
        f"Wrote {public_path}. Share it, for `patchkit audit --key`.",
    )


COMMANDS = [publish, keygen, audit]
