"""Size-limited reading of untrusted text, JSON, YAML and XML files."""

import functools
import json
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

import msgspec
import yaml
from defusedxml import ElementTree

from centernet2.errors import DataError

SchemaT = TypeVar("SchemaT")

_MAX_FILE_BYTES = 4 * 2**30
_MAX_YAML_BYTES = 4 * 2**20
_MAX_YAML_NODES = 200_000


def read_bytes(path: Path, max_bytes: int = _MAX_FILE_BYTES) -> bytes:
    """Return the contents of `path`. Raises DataError if it is larger than `max_bytes`."""
    if (size := path.stat().st_size) > max_bytes:
        raise DataError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, without a byte order mark. Raises DataError otherwise."""
    data = read_bytes(path)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text: {error}.") from None


def decode_json(data: bytes, schema: type[SchemaT]) -> SchemaT:
    """Decode JSON `data` into the msgspec type `schema`, coercing strings to numbers.

    Raises:
        ValueError: if `data` is not JSON; its subclass `msgspec.ValidationError` if `data` does
            not match `schema`.
    """
    try:
        try:
            return msgspec.json.decode(data, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's json module writes NaN and Infinity, which msgspec accepts only in quotes.
            quoted = json.dumps(json.loads(data, parse_constant=str))
            return msgspec.json.decode(quoted, type=schema, strict=False)
    except RecursionError:
        raise ValueError("the nesting is too deep") from None


def read_xml(path: Path) -> Element:
    """Return the root element of `path`. Raises ValueError for invalid XML and for entities."""
    try:
        return ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(str(error)) from None


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """Read the file at `path` with `parse_yaml`."""
    return parse_yaml(read_bytes(path, _MAX_YAML_BYTES), as_text)


def parse_yaml(text: str | bytes, as_text: bool = False) -> Any:
    """Parse one YAML document.

    Args:
        text: the document.
        as_text: keep every scalar as a string, so that class names such as `010` and `no` survive.

    Returns:
        The document's value, or None if it is empty.

    Raises:
        ValueError: for invalid YAML, Python tags, or aliases that expand beyond the node limit.
    """

    @functools.cache
    def count_nodes(node: yaml.Node | None) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(count_nodes(key) + count_nodes(value) for key, value in node.value)
        return 1 + (sum(map(count_nodes, node.value)) if isinstance(node, yaml.SequenceNode) else 0)

    try:
        loader = (yaml.BaseLoader if as_text else yaml.SafeLoader)(text)
        if count_nodes(root := loader.get_single_node()) > _MAX_YAML_NODES:
            raise ValueError(f"it expands to more than {_MAX_YAML_NODES:,} values")
        return None if root is None else loader.construct_document(root)
    except RecursionError:
        raise ValueError("it is nested too deeply, or contains itself") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
