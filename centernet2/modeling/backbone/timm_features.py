"""Any timm model that yields feature maps, as a Detectron2 backbone."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError, WeightsError
from centernet2.modeling.backbone.detic_timm import DeticTimmBackbone, get_timm_arguments
from centernet2.modeling.defaults import PIXEL_MEAN, PIXEL_STD
from centernet2.modeling.parameter_usage import find_used_parameters
from centernet2.modeling.prepare import prepare_module
from centernet2.patches import import_timm

_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}
# The constructor arguments with which timm's transformers accept any input size.
_DYNAMIC_SIZE_KWARGS = {"dynamic_img_size": True, "dynamic_img_pad": True, "strict_img_size": False}


class TimmBackbone(Backbone):
    """Outputs `res2` to `res5`, at strides 4 to 32, regardless of the model's own stage names.

    A missing stride, as in a plain vision transformer, is resampled from the nearest one. The input
    is converted from the detector's channel order and normalization to those of the pretraining.
    """

    mean: Tensor
    std: Tensor
    input_mean: Tensor
    input_std: Tensor

    def __init__(
        self,
        name: str = "resnet50.a1_in1k",
        *,
        out_features: Sequence[str] = ("res3", "res4", "res5"),
        pretrained: bool = True,
        output_stride: int = 32,
        freeze_at: int = 2,
        freeze_batch_norm: bool = True,
        input_format: str = "BGR",
        input_mean: Sequence[float] = PIXEL_MEAN,
        input_std: Sequence[float] = PIXEL_STD,
        prune: bool = False,
    ) -> None:
        """
        Args:
            name: timm's name, with or without a weights tag: "resnet18.tv_in1k".
            out_features: the names of the outputs.
            pretrained: download the weights.
            output_stride: stages that would be coarser are dilated instead.
            freeze_at: 1 freezes the stem, 2 also `res2`, and so on.
            freeze_batch_norm: do not update the running statistics of batch norms.
            input_format: "BGR" or "RGB".
            input_mean, input_std: the normalization that the detector has applied to the input.
            prune: remove the stages after the last of `out_features`.
        """
        super().__init__()
        self._out_feature_strides = get_feature_strides(out_features, output_stride)
        max_stride = max(self._out_feature_strides.values()) if prune else None
        self.trunk = _create_feature_extractor(name, pretrained, output_stride, max_stride)
        self._stage_strides = strides = _get_undilated_strides(
            self.trunk.feature_info.reduction(), output_stride
        )
        self._stages = {key: _find_nearest_stage(strides, _STRIDES[key]) for key in out_features}
        channels = self.trunk.feature_info.channels()
        self._out_features = list(out_features)
        self._out_feature_channels = {key: channels[stage] for key, stage in self._stages.items()}

        self._is_bgr = input_format == "BGR"
        for key in ("mean", "std"):
            self.register_buffer(key, _to_channel_tensor(self.trunk.pretrained_cfg[key]) * 255)
        self.register_buffer("input_mean", _to_channel_tensor(input_mean), persistent=False)
        self.register_buffer("input_std", _to_channel_tensor(input_std), persistent=False)
        self._freeze_batch_norm = freeze_batch_norm
        self._freeze_parameters(freeze_at)
        self.train()
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        return max(self._out_feature_strides.values())

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d) and (
                self._freeze_batch_norm or (layer.affine and not layer.weight.requires_grad)
            ):
                layer.eval()
        return self

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        pixels = x * self.input_std + self.input_mean
        rgb = pixels.flip(1) if self._is_bgr else pixels
        stages = self.trunk((rgb - self.mean) / self.std)
        outputs = {}
        for key, stage in self._stages.items():
            features = stages[stage]
            if getattr(self.trunk, "output_fmt", None) == "NHWC":
                features = features.permute(0, 3, 1, 2)
            size = tuple(-(-side // self._out_feature_strides[key]) for side in x.shape[2:])
            if features.shape[2:] != size:
                features = F.interpolate(features, size, mode="bilinear")
            outputs[key] = features
        return outputs

    def _freeze_parameters(self, freeze_at: int) -> None:
        """Freeze the stages up to `freeze_at`, and unused parameters, which DDP would wait for."""
        self.trunk.eval()
        with torch.inference_mode(False), torch.enable_grad():
            stages = self.trunk(torch.zeros(1, 3, *self.trunk.pretrained_cfg["input_size"][1:]))
        frozen = [
            x
            for x, stride in zip(stages, self._stage_strides, strict=True)
            if stride <= 2**freeze_at
        ]
        used = [stages[stage] for stage in self._stages.values()]
        trainable = find_used_parameters(used) - find_used_parameters(frozen)
        for parameter in self.trunk.parameters():
            parameter.requires_grad_(parameter in trainable)


def get_feature_strides(out_features: Sequence[str], output_stride: int) -> dict[str, int]:
    """Return the stride of each name in `out_features`, limited to `output_stride`."""
    if unknown := set(out_features) - set(_STRIDES):
        raise ConfigError(f"timm backbones output {list(_STRIDES)}, not {sorted(unknown)}.")
    return {name: min(_STRIDES[name], output_stride) for name in out_features}


def _get_undilated_strides(strides: Sequence[int], output_stride: int) -> list[int]:
    """Return the strides that the stages would have without dilation."""
    if output_stride == _STRIDES["res5"]:
        return list(strides)
    first = strides.index(output_stride)
    return [stride << max(stage - first, 0) for stage, stride in enumerate(strides)]


def _find_nearest_stage(strides: Sequence[int], stride: int) -> int:
    """Return the index of the deepest stage whose stride is closest to `stride`."""
    return min(range(len(strides)), key=lambda i: (abs(math.log2(strides[i] / stride)), -i))


def _to_channel_tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


def create_timm_model(name: str, pretrained: bool, **kwargs: Any) -> Any:
    """Call `timm.create_model`, and raise `ConfigError` or `WeightsError` if it fails."""
    timm = import_timm()  # Deferred: importing timm takes a second.

    _validate_model_name(name)
    try:
        return timm.create_model(name, pretrained=pretrained, **kwargs)
    except Exception as error:  # The hub client and timm raise many unrelated types.
        if not pretrained:
            raise ConfigError(f"Cannot use timm's '{name}' in this backbone: {error}") from error
        raise WeightsError(
            f"Cannot get the pretrained weights of '{name}': {error}\nConnect to huggingface.co "
            f"once; or run `hf download timm/{name} --cache-dir DIR` on another machine, copy DIR "
            "here and set HF_HUB_CACHE=DIR and HF_HUB_OFFLINE=1; or start from a checkpoint; or "
            "train from scratch with MODEL.TIMM.PRETRAINED False."
        ) from error


def _validate_model_name(name: str) -> None:
    timm = import_timm()

    if not timm.is_model(name):
        raise ConfigError(f"timm has no model '{name}'; see timm.list_models().")


def _create_feature_extractor(
    name: str, pretrained: bool, output_stride: int, max_stride: int | None
) -> Any:
    timm = import_timm()

    _validate_model_name(name)
    model_module = inspect.getmodule(timm.models.model_entrypoint(name.partition(".")[0]))
    accepted = {
        option
        for _, member in inspect.getmembers(model_module, inspect.isclass)
        if member.__module__ == getattr(model_module, "__name__", None)
        for option in inspect.signature(member.__init__).parameters
    }
    kwargs: dict[str, Any] = {k: v for k, v in _DYNAMIC_SIZE_KWARGS.items() if k in accepted}
    if output_stride != _STRIDES["res5"]:
        if output_stride not in (8, 16) or "output_stride" not in accepted:
            raise ConfigError(
                f"MODEL.TIMM.OUTPUT_STRIDE: '{name}' does not support {output_stride}."
            )
        kwargs["output_stride"] = output_stride
    if max_stride is not None:
        with torch.device("meta"):
            feature_info = create_timm_model(name, False, features_only=True, **kwargs).feature_info
        last_stage = _find_nearest_stage(feature_info.reduction(), max_stride)
        kwargs["out_indices"] = feature_info.out_indices[: last_stage + 1]
    return create_timm_model(name, pretrained, features_only=True, **kwargs)


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    timm_cfg = cfg.MODEL.TIMM
    pretrained = timm_cfg.PRETRAINED and not cfg.MODEL.WEIGHTS
    if timm_cfg.BASE_NAME:
        name, kwargs = get_timm_arguments(timm_cfg.BASE_NAME, timm_cfg.OUT_LEVELS)
        network = create_timm_model(name, pretrained, **kwargs)
        return DeticTimmBackbone(network, timm_cfg.OUT_LEVELS, timm_cfg.FREEZE_BATCH_NORM)
    return TimmBackbone(
        timm_cfg.NAME,
        out_features=timm_cfg.OUT_FEATURES,
        pretrained=pretrained,
        output_stride=timm_cfg.OUTPUT_STRIDE,
        # Randomly initialized layers must stay trainable.
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT if timm_cfg.PRETRAINED else 0,
        freeze_batch_norm=timm_cfg.FREEZE_BATCH_NORM and timm_cfg.PRETRAINED,
        input_format=cfg.INPUT.FORMAT,
        input_mean=cfg.MODEL.PIXEL_MEAN,
        input_std=cfg.MODEL.PIXEL_STD,
    )
