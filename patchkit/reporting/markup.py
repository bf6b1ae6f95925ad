"""Jinja environments in which every value is escaped unless a template marks it as safe."""

import json
import re
import shlex
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, FileSystemLoader, PackageLoader, PrefixLoader, StrictUndefined
from jinja2.sandbox import SandboxedEnvironment
from markupsafe import Markup, escape

# Entities, because the Hub reads `\\(` and `$$` as mathematics before it reads Markdown's own escapes.
_ENTITIES = re.compile(r"[<>&\\$]")
_SYNTAX = re.compile(r"[`*\[\]|~{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=#]|#$")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def collapse_whitespace(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def escape_markdown(value: Any) -> Any:
    """Escape a string so that it shows as written in a heading, paragraph, list item or table cell."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = _SYNTAX.sub(r"\\\g<0>", _ENTITIES.sub(lambda match: f"&#{ord(match[0])};", collapse_whitespace(value)))
    return _LIST_NUMBER.sub(r"\1\\\2", text)


def escape_xml(value: Any) -> Any:
    return escape(collapse_whitespace(value)) if isinstance(value, str) else value


def get_template_environment(kind: str, overrides: Path | None) -> SandboxedEnvironment:
    """Compiling the card takes longer than rendering it, so the built-in templates are cached."""
    return _build_environment(kind, overrides) if overrides else _get_built_in_environment(kind)


@cache
def _get_built_in_environment(kind: str) -> SandboxedEnvironment:
    return _build_environment(kind, None)


def _build_environment(kind: str, overrides: Path | None) -> SandboxedEnvironment:
    """Return the environment for "md" or "svg" templates. `default/NAME` is always the built-in template."""
    built_in_loader = PackageLoader("patchkit.cards", "")
    loaders: list[BaseLoader] = [FileSystemLoader(overrides)] if overrides else []
    environment = SandboxedEnvironment(
        loader=ChoiceLoader([*loaders, built_in_loader, PrefixLoader({"default": built_in_loader})]),
        undefined=StrictUndefined,
        finalize={"md": escape_markdown, "svg": escape_xml}[kind],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["shell"] = lambda text: Markup(shlex.quote(collapse_whitespace(text)))
    environment.filters["python"] = lambda text: Markup(json.dumps(collapse_whitespace(text), ensure_ascii=False))
    return environment


def render_html(template_name: str, **variables: Any) -> bytes:
    """Render a built-in HTML template as UTF-8, escaping every variable."""
    environment = SandboxedEnvironment(
        loader=PackageLoader("patchkit.cards", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template_name).render(variables).encode(errors="replace")
