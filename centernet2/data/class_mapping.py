"""Renaming, merging and dropping classes, and matching labels between datasets by class name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from centernet2.classes import Classes
from centernet2.data.dataset import ALL_CLASSES, IMAGE_LABEL_KEYS, Dataset, Record, Split
from centernet2.errors import ConfigError, DataError, format_truncated_list


@dataclass(frozen=True)
class ClassMapping:
    """A mapping from a dataset's classes to a model's.

    Attributes:
        rename: old name to new name. Classes with the same new name are merged.
        drop: names of the classes whose objects become background.
    """

    rename: Mapping[str, str]
    drop: Sequence[str]

    def validate_names(self, dataset: Dataset) -> None:
        """Raise ConfigError if `rename` or `drop` names a class that is not in `dataset`."""
        names = next(iter(dataset.splits.values())).classes.names
        if unknown := sorted({*self.rename, *self.drop} - set(names)):
            raise ConfigError(
                "`--rename`/`--drop`: unknown class "
                f"{format_truncated_list(list(map(repr, unknown)))} in dataset '{dataset.source}'. "
                f"Available classes: {format_truncated_list(names, 20)}."
            )

    def apply(self, split: Split) -> None:
        """Relabel `split` in place.

        A merged class keeps the category id of the member with its name, or else of the first.
        """
        classes = split.classes
        if {*self.rename, *self.drop}.isdisjoint(classes.names):
            return
        groups: dict[str, list[int]] = {}
        for label, name in enumerate(classes.names):
            if name not in self.drop:
                groups.setdefault(self.rename.get(name, name), []).append(label)
        new_labels = {old: new for new, group in enumerate(groups.values()) for old in group}
        new_labels[ALL_CLASSES] = ALL_CLASSES
        for record in split.records:
            record["annotations"] = [
                annotation | {"category_id": new_labels[annotation["category_id"]]}
                for annotation in record["annotations"]
                if annotation["category_id"] in new_labels
            ]
            # A merged class is absent only if all members are, and not exhaustive if any is.
            for key, combine in zip(IMAGE_LABEL_KEYS, (all, any), strict=True):
                if key in record:
                    listed = set(record[key])
                    record[key] = [
                        new + 1
                        for new, group in enumerate(groups.values())
                        if combine(old + 1 in listed for old in group)
                    ]
        representatives = [
            min(group, key=lambda label: classes.names[label] != name)
            for name, group in groups.items()
        ]
        split.classes = Classes(tuple(groups), tuple(classes.ids[old] for old in representatives))
        if split.frequencies:
            split.frequencies = tuple(split.frequencies[old] for old in representatives)
        split.benchmark = None


def remap_labels(records: list[Record], classes: Classes, target: Classes, source: str) -> None:
    """Convert the labels of `records` to those of the classes with the same names, in place.

    Args:
        records: validated records.
        classes: the classes that their labels index.
        target: the classes that their labels will index.
        source: the dataset of `records`, for the error message.

    Raises:
        DataError: if `records` use a class that is not in `target`.
    """
    target_labels = {name: label for label, name in enumerate(target.names)}

    def convert_label(label: int) -> int:
        if (name := classes.names[label]) not in target_labels:
            raise DataError(f"{source} has the class '{name}', which is not in the dataset.")
        return target_labels[name]

    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] = convert_label(annotation["category_id"])
        for key in record.keys() & IMAGE_LABEL_KEYS:
            record[key] = [convert_label(value - 1) + 1 for value in record[key]]
