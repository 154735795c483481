"""The class names and category ids of a model or a dataset."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Terminal color codes, NUL padding, zero-width spaces and byte order marks.
_INVISIBLE_PATTERN = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")


@dataclass(frozen=True)
class Classes:
    """Class names and the dataset's category ids, both indexed by contiguous label."""

    names: tuple[str, ...]
    ids: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def from_count(cls, count: int, first_id: int = 0) -> "Classes":
        """Create `count` classes named after their ids, which start at `first_id`."""
        ids = tuple(range(first_id, first_id + count))
        return cls(tuple(map(str, ids)), ids)

    @property
    def has_numeric_names(self) -> bool:
        """Whether each name is only its id, because the real names are unknown."""
        return self.names == tuple(map(str, self.ids))

    @classmethod
    def from_metadata(cls, metadata: Any) -> "Classes | None":
        """Return the classes in a `MetadataCatalog` entry, or None without `thing_classes`."""
        names = metadata.get("thing_classes")
        if not names:
            return None
        id_to_label = metadata.get("thing_dataset_id_to_contiguous_id")
        if id_to_label:
            return cls(tuple(names), tuple(sorted(id_to_label, key=id_to_label.get)))
        first_id = 1 if metadata.get("evaluator_type") == "lvis" else 0
        return cls(tuple(names), tuple(range(first_id, first_id + len(names))))


def get_category_name(category: Mapping[str, Any]) -> str:
    """Return the name of a COCO `category`. As in Detectron2, LVIS's is its first synonym."""
    is_lvis = category.get("synset") and category.get("synonyms")
    return parse_class_name(category["synonyms"][0] if is_lvis else category["name"])


def fold_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or in "_" for a space."""
    return name.casefold().replace("_", " ")


def parse_class_name(value: Any) -> str:
    """Return `value` as a string, normalized so that names that look the same are equal.

    Raises:
        ValueError: if `value` is empty or is not a string or a number.
    """
    name = unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ")
    name = (name if name.isprintable() else _INVISIBLE_PATTERN.sub("", name)).strip()
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not name:
        raise ValueError(f"a class name must be a non-empty string, got {value!r}")
    return name
