"""Dataset loading, validation and augmentation."""

from centernet2.data import builtin
from centernet2.data.dataset import Dataset, Split, ValidationIssue
from centernet2.data.load import load_dataset

__all__ = ["Dataset", "Split", "ValidationIssue", "builtin", "load_dataset"]
