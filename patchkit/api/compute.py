"""From a recipe to a validated patch folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patchkit.api.outcome import Outcome
from patchkit.api.private_directory import read_sources, require_outside, resolve_data_directory
from patchkit.checkpoint.resolve import resolve_base, resolve_model, resolve_patch
from patchkit.checkpoint.verify import require_base
from patchkit.errors import InvalidInput, require_extra
from patchkit.patch.store import get_private_directory, read_patch
from patchkit.progress import log, record_stage_times
from patchkit.recipe.recipe import parse_recipe, read_recipe
from patchkit.storage.atomic import require_new


def compute(
    recipe: str | Path | Mapping[str, Any],
    output: str | Path | None,
    *,
    model: str | Path | None = None,
    after: str | Path | None = None,
    data: str | Path | None = None,
    generator: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    allow_not_found: bool = False,
    allow_inconclusive: bool = True,
    dry_run: bool = False,
) -> Outcome:
    """Compute, validate and write a patch. One that does not pass is still written, and says so.

    `recipe` is a file or its contents. `model` and `after` replace the recipe's, and `data` is a directory in which to
    find data that the recipe pins by digest. `generator` is the model or endpoint that writes a concept's data, in
    place of the base. Without `allow_inconclusive`, a job whose sample is too small for a pass is refused before
    training. With `dry_run`, nothing is trained or written, and the result has only a `preflight`.
    """
    if output is None and not dry_run:
        raise InvalidInput("Give a directory for the patch with --output.")
    data = resolve_data_directory(data)
    search = [data] if data else []
    if isinstance(recipe, Mapping):
        request = parse_recipe(dict(recipe), Path(), search=search)
    else:
        request = read_recipe(Path(recipe), search=search)
    if allow_not_found:
        request = request.allow_not_found()
    if generator is not None and (request.target_kind != "concept" or "generated" in request.data):
        raise InvalidInput("--generator applies only to a concept whose recipe has no data.generated.")
    if output is not None:
        require_new(Path(output))

    # Before any download.
    with require_extra("compute"):
        from patchkit.api.job import Job
        from patchkit.runtime import distributed

    if request.data:
        log.info("Records: %s", ", ".join(f"{len(records)} in {role}" for role, records in request.data.items()))
    model, after, earlier, sources = model or request.model, after or request.after, None, {}
    if str(after).startswith("blake3:"):
        raise InvalidInput(f"The recipe builds on the patch {after}. Give that patch with --after.")
    if after:
        earlier = read_patch(after := resolve_patch(after).absolute())
        sources = read_sources(after, earlier.id)
        checkpoint = resolve_base(earlier.base, model)
        require_base(checkpoint, earlier.base)
    else:
        checkpoint = resolve_model(request.require_model(model))
    if output is not None:
        require_outside(get_private_directory(Path(output)), checkpoint.directory)

    with distributed.init_process_group(), record_stage_times():
        job = Job(request, checkpoint, earlier, Path(after) if after else None, sources, device=device, dtype=dtype)
        if dry_run or output is None:
            return job.check(data, generator)
        return job.run(data, generator, Path(output), allow_inconclusive=allow_inconclusive)
