"""The checkpoint format, and safe, strict loading of it and of third-party weights."""

from centernet2.checkpoint.bottom_up import get_bottom_up_name
from centernet2.checkpoint.format import (
    BEST_CHECKPOINT,
    FINAL_CHECKPOINT,
    FORMAT_VERSION,
    LAST_CHECKPOINT,
    Checkpoint,
    find_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from centernet2.checkpoint.loading import load_for_inference, load_for_training

__all__ = [
    "BEST_CHECKPOINT",
    "FINAL_CHECKPOINT",
    "FORMAT_VERSION",
    "LAST_CHECKPOINT",
    "Checkpoint",
    "find_checkpoint",
    "get_bottom_up_name",
    "load_for_inference",
    "load_for_training",
    "read_checkpoint",
    "write_checkpoint",
]
