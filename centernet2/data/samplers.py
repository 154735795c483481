"""Samplers of training images."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler, TrainingSampler
from torch.utils.data import Sampler

from centernet2.data.dataset import Record
from centernet2.errors import ConfigError


class ClassAwareSampler(TrainingSampler):
    """Samples with replacement, weighting an image by the sum of its inverse class frequencies."""

    def __init__(self, records: list[Record], seed: int) -> None:
        super().__init__(len(records), seed=seed)
        label_sets = [{item["category_id"] for item in record["annotations"]} for record in records]
        counts = Counter(label for labels in label_sets for label in labels)
        # Images without objects, if they are kept, count as one more class.
        empty_weight = 1 / max(sum(not labels for labels in label_sets), 1)
        weights = [
            sum(1 / counts[label] for label in labels) or empty_weight for labels in label_sets
        ]
        self.weights = torch.tensor(weights, dtype=torch.float64)

    def _infinite_indices(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed)
        while True:
            yield from self.weights.multinomial(self._size, True, generator=generator).tolist()


def build_sampler(cfg: CfgNode, records: list[Record]) -> Callable[[int], Sampler[int]]:
    """Return a function from a seed to this rank's infinite sampler of indices into `records`."""
    name = cfg.DATALOADER.SAMPLER_TRAIN
    if name == "MultiDatasetSampler":  # Detic's. `LabeledImageMapper` samples the second dataset.
        name = "RepeatFactorTrainingSampler" if cfg.DATALOADER.USE_RFS[0] else "TrainingSampler"
    if name == "TrainingSampler":
        return lambda seed: TrainingSampler(len(records), seed=seed)
    if name == "ClassAwareSampler":
        return lambda seed: ClassAwareSampler(records, seed)
    if name == "RepeatFactorTrainingSampler":
        factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            records, cfg.DATALOADER.REPEAT_THRESHOLD
        )
        return lambda seed: RepeatFactorTrainingSampler(factors, seed=seed)
    raise ConfigError(
        "DATALOADER.SAMPLER_TRAIN must be TrainingSampler, RepeatFactorTrainingSampler or "
        f"ClassAwareSampler, not '{name}'."
    )
