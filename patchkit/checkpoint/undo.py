"""The original values of the rows, columns or tensors that an in-place patch overwrites."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchkit.checkpoint.plan import Job
from patchkit.checkpoint.reader import Location
from patchkit.checkpoint.stream import view_as_rows
from patchkit.patch.arithmetic import find_edited_slices, get_matrix_shape, select_block_slices
from patchkit.patch.tensorfile import DTYPES, get_array_bytes

# The journal lists a region's indices and must stay within MAX_JSON_BYTES. With more, the whole tensor is saved.
MAX_REGION_INDICES = 2**14


@dataclass(frozen=True)
class Region:
    """The slices that can change in one stored tensor, as a matrix, and the whole tensor's digests before and after."""

    file: str
    key: str
    dtype: str
    shape: list[int]
    axis: int
    indices: list[int] | None
    before: str
    after: str

    @property
    def saved_bytes(self) -> int:
        lengths = list(get_matrix_shape(self.shape))
        if self.indices is not None:
            lengths[self.axis] = len(self.indices)
        return lengths[0] * lengths[1] * DTYPES[self.dtype][1]

    def matches_location(self, location: Location) -> bool:
        return (location.dtype, list(location.shape)) == (self.dtype, self.shape)


def get_edited_region(job: Job, result_digest: str) -> Region:
    assert job.expected_digest is not None
    source = job.source
    axis, indices = find_edited_slices(source.shape, job.edits)
    index_list = None if indices is None or len(indices) > MAX_REGION_INDICES else indices.tolist()
    return Region(
        source.path.name,
        source.key,
        source.dtype,
        list(source.shape),
        axis,
        index_list,
        job.expected_digest,
        result_digest,
    )


def save_regions(regions: Sequence[tuple[Region, Location]], path: Path) -> None:
    """Write the regions' current values consecutively."""
    with path.open("xb") as file:
        for region, location in regions:
            file.writelines(get_array_bytes(block[index]) for block, index in _iterate_region_blocks(region, location))


def iterate_restored_blocks(region: Region, location: Location, path: Path, start: int) -> Iterator[memoryview]:
    """Yield a tensor's original bytes, from the values saved location `start` in `path`. It may be partly patched."""
    with path.open("rb") as file:
        file.seek(start)
        for block, index in _iterate_region_blocks(region, location):
            part = block[index]
            block[index] = np.frombuffer(file.read(part.nbytes), part.dtype).reshape(part.shape)
            yield get_array_bytes(block)


def _iterate_region_blocks(region: Region, location: Location) -> Iterator[tuple[np.ndarray, tuple]]:
    indices = None if region.indices is None else np.array(region.indices, np.int64)
    for rows, data in location.iterate_blocks():
        yield view_as_rows(data, location.dtype, rows), select_block_slices(region.axis, indices, rows)[0]
