"""The inference backend that runs an exported ONNX or OpenVINO model."""

from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor

from centernet2.checkpoint.format import find_checkpoint_in_directory
from centernet2.config import (
    KeyPolicy,
    Opts,
    has_policy,
    merge_overrides,
    parse_opts,
    restore_config,
)
from centernet2.data.image_io import BgrImage
from centernet2.errors import ConfigError, InstallError, WeightsError
from centernet2.inference.backends.base import Backend, InferenceOptions
from centernet2.inference.backends.core import build_instances
from centernet2.inference.backends.export_metadata import ExportMetadata
from centernet2.inference.backends.runtimes import RUNTIME_BY_SUFFIX
from centernet2.inference.views import TestTimeTransform
from centernet2.utils.file_io import PathLike

DEFAULT_STEM = "model"


def find_export(source: PathLike) -> Path | None:
    """Return the exported model that `source` names or contains, or None if there is none.

    A directory that also contains a checkpoint is a run directory, and gives None.
    """
    path = Path(source).expanduser()
    if not path.is_dir():
        return path if path.suffix.lower() in RUNTIME_BY_SUFFIX else None
    if not source or find_checkpoint_in_directory(path):
        return None
    candidates = (path / (DEFAULT_STEM + suffix) for suffix in RUNTIME_BY_SUFFIX)
    files = [file for file in candidates if file.is_file()]
    if len(files) > 1:
        raise WeightsError(f"{path} contains two exports. Specify {files[0]} or {files[1]}.")
    return files[0] if files else None


class ExportedModel(Backend):
    """Runs an exported model, one image at a time.

    Args:
        path: an `.onnx` or `.xml` file.
        opts: alternating config keys and values, limited to keys that act outside the graph.
        device: "cpu", "cuda" or "cuda:N". By default `MODEL.DEVICE` in `opts`; otherwise the GPU
            if the runtime can use one.

    Attributes:
        files: the model's files.
        cfg: its config. `MODEL.DEVICE` is "cpu" unless overridden, as inputs and outputs are there.
    """

    def __init__(self, path: Path, opts: Opts = (), device: str | None = None) -> None:
        runtime_class = RUNTIME_BY_SUFFIX[path.suffix.lower()]
        self.files = [path, *map(path.with_suffix, runtime_class.suffixes[1:])]
        for file in self.files:
            if not file.is_file():
                raise WeightsError(f"There is no exported model at {file}.")
        self._arguments = path.absolute(), list(opts), device
        overrides = dict(zip(opts[::2], opts[1::2], strict=False))
        try:
            self._runtime = runtime_class(path, device or overrides.get("MODEL.DEVICE"))
        except (ConfigError, InstallError):
            raise
        except Exception as error:  # Each runtime defines its own exception types.
            cause = str(error).strip().splitlines()[-1]
            raise WeightsError(f"{path} is corrupt, or is not a model: {cause}") from error
        self.metadata = ExportMetadata.from_json(self._runtime.metadata, path)
        self.cfg: CfgNode = restore_config(self.metadata.config)
        self.cfg.MODEL.DEVICE = "cpu"
        merge_overrides(self.cfg, parse_opts(opts))
        if frozen_keys := [
            key for key in overrides if not has_policy(key, KeyPolicy.EXPORT_OVERRIDABLE)
        ]:
            raise ConfigError(
                f"{frozen_keys[0]} cannot be changed in an export. Set it when exporting."
            )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A runtime's session cannot be pickled, so the copy loads the same file."""
        return type(self), self._arguments

    def inference(
        self, image: BgrImage, view: TestTimeTransform, options: InferenceOptions
    ) -> Instances:
        """Run the graph on one `view` of the uint8 BGR `image` [H, W, 3].

        Returns:
            The detections on the CPU, in the pixels of the view, by descending score.
        """
        self._validate_options(options)
        thresholds = options.thresholds
        if thresholds is None:
            num_classes = len(self.metadata.class_names)
            thresholds = torch.full((num_classes,), self.metadata.test_threshold)
        pixels = view.apply_image(image, self.cfg, torch.device("cpu"))
        inputs = {"image": pixels, "thresholds": thresholds}
        arrays = self._runtime({name: value.contiguous().numpy() for name, value in inputs.items()})
        outputs = {
            name: torch.from_numpy(array)
            for name, array in arrays.items()
            if options.masks or name != "masks"
        }
        return build_instances(outputs, view.shape)

    def segment(self, image: BgrImage, view: TestTimeTransform, instances: Instances) -> Tensor:
        """Raise `ConfigError`: the graph has no input for boxes."""
        raise ConfigError("An export cannot predict masks for given boxes. Use the checkpoint.")

    def _validate_options(self, options: InferenceOptions) -> None:
        if options.is_tta or options.centers is not None:
            raise ConfigError("--tta and --true-centres need the checkpoint, not an export.")
        exported_max = self.metadata.max_detections
        if options.max_detections is None or exported_max < 0:
            return
        if not 0 <= options.max_detections <= exported_max:
            raise ConfigError(
                f"This needs more than the export's {exported_max} detections per image. Use the "
                "checkpoint, or export it with a higher limit."
            )
