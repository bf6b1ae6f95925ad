"""Reading Parquet."""

from pathlib import Path

from patchkit.data.limits import check_count, check_size, read_data_bytes
from patchkit.data.report import ReadReport
from patchkit.data.table import Table, number_records
from patchkit.errors import InvalidInput, require_extra


def read_parquet(path: Path, report: ReadReport) -> Table:
    data = read_data_bytes(path)
    with require_extra("compute"):
        import pyarrow.parquet
    report.add_fact("Format", "Parquet")
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        check_count(file.metadata.num_rows, "records", path)
        byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        check_size(byte_count, path, "once unpacked")
        return Table(path, number_records(file.read().to_pylist()), is_typed=True)
    except (pyarrow.ArrowException, OSError):
        raise InvalidInput(f"{path} is not a readable Parquet file.") from None
