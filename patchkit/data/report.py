"""A description of how data was read. It holds column names and counts, and no values."""

from collections import Counter, defaultdict
from pathlib import Path

from patchkit.errors import format_truncated_list
from patchkit.progress import log

_MAX_LISTED = 30
_TOPICS = ("Format", "Encoding", "Layout", "Columns", "Values")


class ReadReport:
    def __init__(self) -> None:
        self._facts: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._warnings: dict[str, None] = {}
        self.ignored_columns: set[str] = set()
        # Content other than columns that is in no record, such as "images", with the number of occurrences.
        self.ignored_content: Counter[str] = Counter()

    def add_fact(self, topic: str, fact: str) -> None:
        self._facts[topic][fact] = None

    def add_warning(self, warning: str) -> None:
        self._warnings[warning] = None

    def format_lines(self) -> list[str]:
        facts = [
            f"{topic}: {format_truncated_list(self._facts[topic], _MAX_LISTED)}"
            for topic in _TOPICS
            if self._facts[topic]
        ]
        return facts + self._format_warnings()

    def log_warnings(self, path: Path) -> None:
        for warning in self._format_warnings():
            log.warning("%s: %s.", path, warning)

    def _format_warnings(self) -> list[str]:
        lines = list(self._warnings)
        if self.ignored_columns:
            lines.append(f"Ignored columns: {format_truncated_list(sorted(self.ignored_columns), _MAX_LISTED)}")
        counts = [f"{content} ({count:,})" for content, count in self.ignored_content.items() if count]
        if counts:
            lines.append(f"Ignored content: {format_truncated_list(counts, _MAX_LISTED)}")
        return lines
