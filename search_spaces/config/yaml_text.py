"""YAML as people type it, read into plain values that remember their lines."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from search_spaces.errors import BadInput

MAX_BYTES = 1_000_000
MAX_DEPTH = 30
TOO_LARGE = "is over the limit of 1 MB for a study file, counting each alias at its full size"

# YAML 1.2's scalars. PyYAML follows 1.1, where `no` is false, `010` is 8 and `1e-3` is text.
NULL = r"|~|null|Null|NULL"
SCALARS: list[tuple[str, Callable[[str], Any]]] = [
    (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    (r"[-+]?\d[\d_]{0,30}", lambda text: int(text.replace("_", ""))),
    (r"[-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?", float),
]
# Names and paths stay text, even if they look like numbers.
TEXT_KEYS = (
    r"name|workspace|tracking_uri|run_first|split\.extend|collection(?!\.max_excluded).*"
    r"|(.*\.)?model\.(name|weights)"
)


def parse_yaml(text: str, origin: str, key: str = "") -> tuple[Any, dict[str, int]]:
    """Return the document and the line of each dotted key. `key` is where the text is meant to go."""
    if len(text) > MAX_BYTES:
        raise BadInput(f"{origin} {TOO_LARGE}.")
    reader = _Reader(origin)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise BadInput(_explain(error, text, origin)) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{origin} is not YAML text: {error}") from None
    document = None if root is None else reader.read(root, key, depth=0)
    return document, reader.lines


def _explain(error: yaml.MarkedYAMLError, text: str, origin: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()
    line = lines[number] if number < len(lines) else ""
    hint = ""
    if "\t" in line:
        hint = " The line has a tab: use spaces."
    elif "\\" in line and '"' in line:
        hint = " Write a Windows path in single quotes or with forward slashes."
    return f"{origin}, line {number + 1}: {error.problem}.{hint}"


def _read_scalar(node: yaml.Node, key: str) -> Any:
    is_quoted = bool(getattr(node, "style", None))
    if is_quoted:
        return node.value
    if re.fullmatch(NULL, node.value):
        return None
    if re.fullmatch(TEXT_KEYS, key):
        return node.value
    for pattern, convert in SCALARS:
        if re.fullmatch(pattern, node.value):
            return convert(node.value)
    return node.value


class _Reader:
    """Walks YAML's nodes, noting each key's line and counting the size with aliases expanded."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[str, int] = {}
        self.size = 0

    def read(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self.size > MAX_BYTES or depth > MAX_DEPTH:
            raise BadInput(f"{self.origin} {TOO_LARGE}, or nests more than {MAX_DEPTH} deep.")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, key, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth + 1)
        return _read_scalar(self._whole_characters(node), key)

    def _whole_characters(self, node: yaml.Node) -> yaml.Node:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
        try:
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            where = f"{self.origin}, line {node.start_mark.line + 1}"
            raise BadInput(f"{where}: an escape stands for only half of a character.") from None
        return node

    def _mapping(self, node: yaml.MappingNode, key: str, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            line = name_node.start_mark.line + 1
            where = f"{self.origin}, line {line}"
            if not isinstance(name, str):
                raise BadInput(f"{where}: a key must be plain text.")
            name = self._whole_characters(name_node).value
            self.size += len(name)
            if name == "<<":
                merged = self.read(value_node, key, depth)
                for part in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(part, dict):
                        raise BadInput(f"{where}: << takes a mapping.")
                    inherited = part | inherited
                continue
            inner = f"{key}.{name}" if key else name
            if name in own:
                raise BadInput(f"{where}: {inner} is repeated from line {self.lines[inner]}. Keep one.")
            self.lines[inner] = line
            own[name] = self.read(value_node, inner, depth)
        return inherited | own
