"""Parsing the lists and dicts that pandas and NumPy write into text cells."""

import ast
import json
import re
import warnings
from typing import Any

_MAX_LITERAL_LENGTH = 2**20
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+|\S""", re.DOTALL)
_CONSTRUCTOR = re.compile(r"(?:np\.|numpy\.)?(?:array|list|str_|int\d+|float\d+)")


def parse_literal(cell: str) -> Any:
    """Return the list or dict that `cell` spells as JSON or as a Python or NumPy repr, or `cell` if it is neither."""
    source = cell.strip()
    if not source.startswith(("[", "{", "('", '("', "array([")):
        return cell
    try:
        return json.loads(source)
    except (ValueError, RecursionError):
        pass
    if len(source) > _MAX_LITERAL_LENGTH:
        raise ValueError("a cell holds a Python list of more than 1 MiB. Save the data as JSON Lines")
    try:
        with warnings.catch_warnings(action="ignore"):  # A warning about an escape sequence would quote the data.
            value = _evaluate(ast.parse(_insert_commas(source), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return cell
    if isinstance(value, list) and len(value) > 1 and ... in value:
        raise ValueError("NumPy abbreviated a list with '...'. Save the data as JSON Lines")
    return value if isinstance(value, list | dict) else cell


def _insert_commas(source: str) -> str:
    """NumPy separates elements with spaces, and Python would concatenate adjacent strings."""
    tokens: list[str] = []
    for token in _TOKEN.findall(source):
        follows_value = tokens and tokens[-1] not in "[{(,:="
        if follows_value and token not in "]}(),:=":
            tokens.append(",")
        tokens.append(token)
    return "".join(tokens)


def _evaluate(node: ast.expr) -> Any:
    """Like `ast.literal_eval`, but a call such as `array([1], dtype=int32)` gives its first argument."""
    match node:
        case ast.Call(func=function, args=[argument]) if _CONSTRUCTOR.fullmatch(ast.unparse(function)):
            return _evaluate(argument)
        case ast.Name(id="nan"):
            return None
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return [_evaluate(element) for element in elements]
        case ast.Dict(keys=keys, values=values):
            return {str(_evaluate(key)): _evaluate(value) for key, value in zip(keys, values, strict=True) if key}
    return ast.literal_eval(node)
