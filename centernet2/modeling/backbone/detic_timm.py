"""timm's ResNets and ConvNeXt, under the config keys and tensor names of Detic's checkpoints."""

from collections.abc import Sequence
from typing import Any

from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import Backbone
from torch import Tensor

from centernet2.errors import ConfigError
from centernet2.modeling.prepare import prepare_module

# timm's name and constructor arguments. It has no ImageNet-21K weights for ResNet-50.
_TIMM_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet18": ("resnet18.tv_in1k", {}),
    "resnet50": ("resnet50.a1_in1k", {}),
    "resnet50_in21k": ("resnet50.a1_in1k", {}),
    "convnext_tiny_21k": ("convnext_tiny.fb_in22k", {"drop_path_rate": 0.2}),
}


def get_timm_arguments(base_name: str, out_levels: Sequence[int]) -> tuple[str, dict[str, Any]]:
    """Return the name and keywords of `timm.create_model` for `MODEL.TIMM.BASE_NAME`."""
    if base_name not in _TIMM_MODELS:
        raise ConfigError(
            f"MODEL.TIMM.BASE_NAME must be one of {list(_TIMM_MODELS)}, not '{base_name}'. For any "
            "other timm model, leave it empty and set MODEL.TIMM.NAME."
        )
    name, kwargs = _TIMM_MODELS[base_name]
    return name, kwargs | {"features_only": True, "out_indices": [i - 1 for i in out_levels]}


class DeticTimmBackbone(Backbone):
    """Outputs timm's feature L - 1 as `layerL`. The detector normalizes the input."""

    def __init__(
        self, network: Any, out_levels: Sequence[int], freeze_batch_norm: bool = True
    ) -> None:
        """
        Args:
            network: the timm model that `get_timm_arguments` describes.
            out_levels: each L, in ascending order.
            freeze_batch_norm: convert batch norms to `FrozenBatchNorm2d`.
        """
        super().__init__()
        self.base = network
        self._is_resnet = "layer1" in network
        self._out_features = names = [f"layer{level}" for level in out_levels]
        info = self.base.feature_info
        self._out_feature_channels = dict(zip(names, info.channels(), strict=True))
        self._out_feature_strides = dict(zip(names, info.reduction(), strict=True))
        if freeze_batch_norm:
            FrozenBatchNorm2d.convert_frozen_batchnorm(self.base)
        self.register_load_state_dict_pre_hook(_drop_classifier)
        prepare_module(self)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if not self._is_resnet:
            return dict(zip(self._out_features, self.base(x), strict=True))
        outputs = {"layer1": self.base.conv1(x, norm=self.base.bn1, relu=True)}
        x = self.base.maxpool(outputs["layer1"])
        stages = (stage for name, stage in self.base.items() if name.startswith("layer"))
        for level, stage in enumerate(stages, start=2):
            for index, block in enumerate(stage):
                x = _run_resnet_block(block, x, reuse_input=index > 0)
            outputs[f"layer{level}"] = x
        return {name: outputs[name] for name in self._out_features}


def _run_resnet_block(block: Any, x: Tensor, reuse_input: bool) -> Tensor:
    """Compute timm's `BasicBlock` or `Bottleneck` with the fused steps of `OptimizedConv2d`."""
    y = block.conv1(x, norm=block.bn1, relu=True)
    last_conv, last_norm = block.conv2, block.bn2
    if hasattr(block, "conv3"):
        y = block.conv2(y, norm=block.bn2, relu=True)
        last_conv, last_norm = block.conv3, block.bn3
    if block.downsample is not None:
        residual = block.downsample[0](x, norm=block.downsample[1])
    else:
        residual = x if reuse_input else x.clone()
    return last_conv(y, residual, relu=True, norm=last_norm)


def _drop_classifier(_: Any, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    """Detic's ResNet-50 checkpoints contain an unused ImageNet classifier of 23 million weights."""
    for name in ("weight", "bias"):
        state.pop(f"{prefix}base.fc.{name}", None)
