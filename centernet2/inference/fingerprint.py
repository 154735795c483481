"""Fingerprints, which tell whether cached results belong to the job that would resume them."""

import hashlib
import json
import os
import zlib
from typing import Any

from centernet2.config import select_result_values
from centernet2.data import Split
from centernet2.inference.backends.exported import ExportedModel
from centernet2.inference.detector import Detector


def compute_job_fingerprint(detector: Detector, *options: Any) -> str:
    """Hash the weights, classes and config of `detector`, and the JSON-serializable `options`.

    The device, execution modes and local paths are excluded, so a job can resume on another host.
    """
    if isinstance(detector.model, ExportedModel):
        checksums = [zlib.crc32(file.read_bytes()) for file in detector.model.files]
    else:
        tensors = detector.model.state_dict().values()
        checksums = [zlib.crc32(tensor.float().contiguous().cpu().numpy()) for tensor in tensors]
    job = [select_result_values(detector.cfg), vars(detector.classes), checksums, *options]
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def describe_split(split: Split) -> list[Any]:
    """Return the classes of `split`, and the id, name and file size of each of its images."""
    images = [
        (record["image_id"], os.path.basename(path), os.path.isfile(path) and os.path.getsize(path))
        for record in split.records
        for path in [record["file_name"]]
    ]
    return [vars(split.classes), images]
