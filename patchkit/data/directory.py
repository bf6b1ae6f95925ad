"""Listing the data files under a directory."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from patchkit.data.limits import check_count, check_size
from patchkit.data.report import ReadReport
from patchkit.errors import InvalidInput

_UNSUPPORTED_DOCUMENTS = frozenset(
    {".doc", ".docx", ".eml", ".htm", ".html", ".msg", ".ods", ".odt", ".pdf", ".rst", ".rtf", ".xls"}
)


def list_data_files(
    directory: Path, suffixes: Collection[str], report: ReadReport, *, as_documents: bool
) -> list[Path]:
    """Return the files with one of `suffixes`, sorted. The size limits are checked before any file is read.

    With `as_documents`, subdirectories are included, and a document in an unsupported format is an error.
    """
    paths = []
    byte_count = 0
    try:
        for file_count, path in enumerate(_iterate_files(directory, report, recursive=as_documents), 1):
            check_count(file_count, "files", directory)
            suffix = path.suffix.lower()
            if suffix in suffixes:
                paths.append(path)
                byte_count += path.stat().st_size
                check_size(byte_count, directory, "with all its data files")
            elif as_documents and suffix in _UNSUPPORTED_DOCUMENTS:
                raise InvalidInput(f"{path}: {suffix} files cannot be read. Convert it to plain text, or move it.")
            else:
                report.ignored_content["files of other types"] += 1
    except OSError as error:
        raise InvalidInput(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not paths:
        raise InvalidInput(f"{directory} holds no data files. Their names must end in one of {', '.join(suffixes)}.")
    report.add_fact("Format", f"directory (data files: {len(paths):,})")
    return sorted(paths)


def _iterate_files(directory: Path, report: ReadReport, *, recursive: bool) -> Iterator[Path]:
    pending = [directory]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                # Office names its lock files ~$NAME, and macOS adds __MACOSX to archives.
                if entry.name.startswith((".", "~$", "__MACOSX")):
                    report.ignored_content["hidden files and directories"] += 1
                elif entry.is_file():
                    yield Path(entry.path)
                elif recursive and entry.is_dir(follow_symlinks=False):
                    pending.append(Path(entry.path))
                else:
                    report.ignored_content["subdirectories, links and special files"] += 1
