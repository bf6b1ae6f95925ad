"""Reading Markdown as its text, without markup, front matter or tables."""

import re
from pathlib import Path
from typing import Any

from patchkit.data.grid import GridRow, find_header, read_grid
from patchkit.data.plain_text import split_passages
from patchkit.data.report import ReadReport
from patchkit.data.table import Table

# YAML or TOML between fences. It starts with a key, unlike prose between two thematic breaks.
_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+) *\n(?=(?:#.*\n|\n)*[\w\"-]+ *[:=])(?s:.*?)\n(?:\1|\.\.\.) *(?=\n|\Z)")
_INLINE_MARKUP = re.compile(r"[*_`~\[<&\\]")
_BLOCK_MARKUP = re.compile(r"(?m)\||^[ \t]*(?:[-+#>=]|\d+[.)](?:\s|$))")
# Other names in angle brackets, such as <PERSON>, are text.
_HTML_MARKUP = re.compile(
    r"<!--(?s:(?!<!--).)*?-->|</?(?:a|b|blockquote|br|center|code|details|div|em|h[1-6]|hr|i|img|kbd|li|ol|p|pre|span"
    r"|strong|sub|summary|sup|table|tbody|td|th|thead|tr|u|ul)(?:\s[^<>]*)?/?>"
)


def read_markdown(text: str, path: Path, report: ReadReport, *, prefer_tables: bool) -> list[Table]:
    """Return the prose. Tables with known columns are read instead if `prefer_tables`, or if there is no paragraph."""
    report.add_fact("Format", "Markdown")
    front_matter = _FRONT_MATTER.match(text)
    if front_matter:
        report.ignored_content["front matter"] += 1
        text = "\n" * front_matter[0].count("\n") + text[front_matter.end() :]
    if not _INLINE_MARKUP.search(text) and not _BLOCK_MARKUP.search(text):
        return [Table(path, split_passages([(1, text)], report))]

    document = _Document(text, report)
    tables = []
    for grid in document.grids:
        header = find_header([grid[0][1]])
        if header and (prefer_tables or not document.has_paragraph):
            tables.append(Table(path, read_grid(grid, header, str(path), report, "Give each column a name.")))
        else:
            report.ignored_content["Markdown tables"] += 1
    if tables:
        report.ignored_content["passages outside tables"] += len(document.blocks)
        return tables
    return [Table(path, split_passages(document.blocks, report))]


class _Document:
    """The text of a document's headings, paragraphs and code (`blocks`), and the cells of its tables (`grids`)."""

    def __init__(self, text: str, report: ReadReport) -> None:
        from markdown_it import MarkdownIt

        self.blocks: list[tuple[int, str]] = []
        self.grids: list[list[GridRow]] = []
        self.has_paragraph = False
        self._report = report
        self._environment: dict[str, Any] = {}
        self._inline_parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
        # Most passages have no inline markup, so the inline parser runs only on those that do.
        block_parser = MarkdownIt("js-default").disable("inline")
        self._collect_blocks(block_parser.parse(text, self._environment))
        report.ignored_content["link definitions"] += len(self._environment.get("references", ()))

    def _collect_blocks(self, tokens: list[Any]) -> None:
        parent = ""
        prefix = ""
        for token in tokens:
            line_number = token.map[0] + 1 if token.map else 0
            if token.type == "table_open":
                self.grids.append([])
            elif token.type == "tr_open":
                self.grids[-1].append((f"line {line_number}", []))
            elif token.type == "list_item_open":
                # In "1984. The year began" the number is text, although CommonMark reads it as a list marker.
                prefix = f"{token.info}{token.markup} " if len(token.info) > 3 else ""
            elif token.type in ("fence", "code_block"):
                self.blocks.append((line_number, token.content))
            elif token.type == "inline" and parent in ("th_open", "td_open"):
                self.grids[-1][-1][1].append(self._strip_markup(token.content))
            elif token.type == "inline":
                self.blocks.append((line_number, prefix + self._strip_markup(token.content)))
                self.has_paragraph = self.has_paragraph or parent == "paragraph_open"
                prefix = ""
            parent = token.type

    def _strip_markup(self, source: str) -> str:
        if not _INLINE_MARKUP.search(source):
            return source
        source, tag_count = _HTML_MARKUP.subn(lambda tag: " " if re.match("<(br|t[dh])", tag[0]) else "", source)
        self._report.ignored_content["HTML tags and comments"] += tag_count
        text = ""
        closing_marks = []
        for token in self._inline_parser.parseInline(source, self._environment)[0].children or ():
            if token.type in ("softbreak", "hardbreak"):
                text += "\n"
            elif token.type == "image":
                self._report.ignored_content["images"] += 1
            elif token.type == "link_open" and token.markup != "autolink":
                self._report.ignored_content["link destinations"] += 1
            elif token.type in ("em_open", "strong_open"):
                # Inside a word, as in a password or in 2*3*4, an asterisk is text.
                closing_marks.append(token.markup if re.fullmatch("[A-Za-z0-9]", text[-1:]) else "")
                text += closing_marks[-1]
            elif token.type in ("em_close", "strong_close"):
                text += closing_marks.pop()
            else:
                text += token.content
        return text
