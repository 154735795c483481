"""This package's metrics as a Detectron2 `DatasetEvaluator`."""

import json
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from centernet2.classes import Classes
from centernet2.data import Split
from centernet2.data.load import load_splits
from centernet2.errors import DataError
from centernet2.evaluation.crowdhuman_io import write_odgt_results
from centernet2.evaluation.from_split import build_ground_truth
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.evaluation.options import DEFAULT_EVAL_OPTIONS, EvalOptions
from centernet2.evaluation.result_encoder import ResultEncoder
from centernet2.evaluation.results import DetectionResults, write_results
from centernet2.evaluation.scoring import MetricsByTask, evaluate_results, load_results
from centernet2.schemas import odgt
from centernet2.utils.file_io import PathLike, atomic_write


class DetectionEvaluator(DatasetEvaluator):
    """Evaluates boxes and masks by the dataset's protocol: COCO, LVIS, Pascal VOC or CrowdHuman.

    It evaluates the detections that the model outputs. AP-fixed and CrowdHuman's metrics assume no
    limit per image, so raise the model's `TEST.DETECTIONS_PER_IMAGE` for them.

    Args:
        dataset_name: a name in `DatasetCatalog`, a dataset's path, or a loaded `Split`.
        output_dir: a directory for the results file and `scores.json`. None saves nothing.
        options: selects the optional metrics.
        model_classes: the model's classes, matched to the dataset's by name. By default the model
            predicts the dataset's contiguous labels.
        amodal_boxes: use unclipped ground-truth boxes, for a model whose boxes are not clipped.
        distributed: gather the detections of all ranks. Otherwise each rank evaluates its own.
    """

    def __init__(
        self,
        dataset_name: str | Split,
        output_dir: PathLike | None = None,
        *,
        options: EvalOptions = DEFAULT_EVAL_OPTIONS,
        model_classes: Classes | None = None,
        amodal_boxes: bool = False,
        distributed: bool = True,
    ) -> None:
        if isinstance(dataset_name, Split):
            split = dataset_name
        else:
            (split,) = load_splits(
                dataset_name, lambda dataset: [dataset.get_evaluation_split_name()]
            )
        self._split = split
        self._ground_truth = build_ground_truth(split, amodal_boxes)
        self._options = options.resolve(self._ground_truth)
        self._encoder = ResultEncoder(model_classes or split.classes, split.classes)
        self._output_dir = Path(output_dir).expanduser() if output_dir else None
        self._distributed = distributed
        self._id_by_file = {record["file_name"]: record["image_id"] for record in split.records}
        self._id_by_string = {
            str(record["image_id"]): record["image_id"] for record in split.records
        }
        self.reset()

    def reset(self) -> None:
        """Discard the detections of the previous evaluation."""
        self._results_by_id: dict[int | str, bytes] = {}
        self._has_masks = False

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        """Store the detections of a batch, serialized and with masks as RLE.

        Args:
            inputs: per image, a dict with the dataset's "image_id", or else its "file_name".
            outputs: per image, a dict whose "instances" are in the original image's pixels, with
                `pred_boxes`, `scores`, `pred_classes`, and optionally boolean `pred_masks`
                [D, H, W] and `pred_head_boxes`.
        """
        for record, output in zip(inputs, outputs, strict=True):
            image_id, instances = self._get_image_id(record), output["instances"].to("cpu")
            self._has_masks |= instances.has("pred_masks")
            self._results_by_id[image_id] = msgspec.json.encode(self._encoder(instances, image_id))

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Compute the metrics. The objects of an image that was not processed count as missed.

        Returns:
            On rank 0, percentages by task and metric, as from `centernet2.score`, but with NaN
            instead of None, as in Detectron2. On other ranks, an empty dict.
        """
        shards = [(self._results_by_id, self._has_masks)]
        if self._distributed:
            shards = comm.gather(shards[0])
            if not comm.is_main_process():
                return {}
        merged = {image_id: data for shard, _ in shards for image_id, data in shard.items()}
        metrics, _ = save_and_evaluate(
            (merged.get(record["image_id"], b"[]") for record in self._split.records),
            self._split,
            self._ground_truth,
            self._options,
            self._output_dir,
            expect_masks=any(has_masks for _, has_masks in shards),
        )
        return {
            task: {name: math.nan if value is None else value for name, value in values.items()}
            for task, values in metrics.items()
        }

    def _get_image_id(self, record: dict[str, Any]) -> int | str:
        key = "image_id" if "image_id" in record else "file_name"
        image_ids = self._id_by_string if key == "image_id" else self._id_by_file
        if (value := str(record.get(key))) not in image_ids:
            raise DataError(f"The dataset '{self._split.name}' has no image with {key} {value}.")
        return image_ids[value]


def save_and_evaluate(
    json_lists: Iterable[bytes],
    split: Split,
    ground_truth: GroundTruth,
    options: EvalOptions,
    output_dir: Path | None,
    *,
    expect_masks: bool,
) -> tuple[MetricsByTask, DetectionResults]:
    """Write a results file, evaluate it, and write `scores.json`.

    Args:
        json_lists: for each of the `split`'s records, its COCO results as a serialized list.
        ground_truth: of `split`.
        options: resolved for `ground_truth`.
        output_dir: None uses a temporary directory.
        expect_masks: report mask metrics even if there are no detections.

    Returns:
        The metrics, and the detections that were evaluated.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = output_dir or Path(temporary_directory)
        name = f"{'lvis' if ground_truth.is_lvis else 'coco'}_instances_results.json"
        path = directory / (odgt.RESULTS_NAME if split.is_crowdhuman else name)
        with atomic_write(path) as file:
            if split.is_crowdhuman:
                write_odgt_results(file, split.records, json_lists)
            else:
                write_results(file, json_lists)
        plot = output_dir / "miss_rate.png" if output_dir else None
        results = load_results(path, ground_truth, options)
        metrics = evaluate_results(
            results, ground_truth, options, expect_masks=expect_masks, plot=plot
        )
        with atomic_write(directory / "scores.json") as file:
            file.write(json.dumps(metrics).encode())
    return metrics, results
