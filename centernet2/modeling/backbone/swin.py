"""timm's Swin Transformer, with the tensor names and the padding of Swin's detection code.

timm shifts a feature map and then pads it to whole windows. Detection checkpoints were trained to
pad first, which gives other features unless the input's sides are multiples of 224.

A feature map is a matrix of tokens [N * H * W, C]. It has B windows of T tokens per image.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.backbone.timm_features import create_timm_model
from centernet2.modeling.prepare import prepare_module
from centernet2.ops.static_shapes import make_vector

# timm's name and the drop path rate, by `MODEL.SWIN.SIZE`.
_TIMM_MODELS = {
    "T": ("swin_tiny_patch4_window7_224.ms_in1k", 0.2),
    "S": ("swin_small_patch4_window7_224.ms_in1k", 0.2),
    "B": ("swin_base_patch4_window7_224.ms_in1k", 0.3),
    "B-22k": ("swin_base_patch4_window7_224.ms_in22k", 0.3),
    "B-22k-384": ("swin_base_patch4_window12_384.ms_in22k", 0.3),
    "L-22k": ("swin_large_patch4_window7_224.ms_in22k", 0.3),
    "L-22k-384": ("swin_large_patch4_window12_384.ms_in22k", 0.3),
}
_MASKED_LOGIT = -100.0


class _Windows(NamedTuple):
    """Padding, shifting and partitioning as one gather, and their inverse as another.

    Attributes:
        token_indices: [N * B * T], into the tokens. Padding has the index after the last token.
        inverse_indices: [N * H * W], into the windows' tokens.
        mask: [N * B, 1, T, T], which separates tokens from opposite edges; None without a shift.
    """

    token_indices: Tensor
    inverse_indices: Tensor
    mask: Tensor | None


class SwinTransformer(Backbone):
    """Outputs stage i as `swin{i}`, at stride 2 ** (i + 2)."""

    def __init__(
        self, size: str = "T", out_stages: Sequence[int] = (1, 2, 3), *, pretrained: bool = False
    ) -> None:
        """
        Args:
            size: a value of `MODEL.SWIN.SIZE`, such as "B-22k".
            out_stages: each i, from 0 to 3.
            pretrained: download ImageNet weights.
        """
        super().__init__()
        if size not in _TIMM_MODELS:
            raise ConfigError(f"MODEL.SWIN.SIZE must be one of {list(_TIMM_MODELS)}, not '{size}'.")
        name, drop_path_rate = _TIMM_MODELS[size]
        model = create_timm_model(
            name, pretrained, num_classes=0, drop_path_rate=drop_path_rate, strict_img_size=False
        )
        self.patch_embed, self.layers = model.patch_embed, nn.ModuleList()
        last_stage = max(out_stages)
        for index, stage in enumerate(model.layers[: last_stage + 1]):
            modules = {"blocks": stage.blocks}
            if index < last_stage:  # timm downsamples at the start of the next stage.
                modules["downsample"] = model.layers[index + 1].downsample
            self.layers.append(nn.ModuleDict(modules))
        self._out_feature_channels = {f"swin{i}": model.embed_dim * 2**i for i in out_stages}
        self._out_feature_strides = {f"swin{i}": 2 ** (i + 2) for i in out_stages}
        self._out_features = list(self._out_feature_strides)
        for index in out_stages:
            self.add_module(f"norm{index}", nn.LayerNorm(model.embed_dim * 2**index))
        self.register_load_state_dict_pre_hook(_drop_position_indices)
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        return max(self._out_feature_strides.values())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x, outputs = self.patch_embed(x), {}
        stages: Any = self.layers
        for index, stage in enumerate(stages):
            size = stage.blocks[0].window_size[0]
            windows = [_compute_windows(x, size, shift) for shift in (0, size // 2)]
            tokens = x.flatten(0, 2)
            for block_index, block in enumerate(stage.blocks):
                attended = _attend(block.attn, block.norm1(tokens), windows[block_index % 2])
                x = x + block.drop_path1(attended.view_as(x))
                x = x + block.drop_path2(block.mlp(block.norm2(x.flatten(0, 2))).view_as(x))
                tokens = x.flatten(0, 2)
            if f"swin{index}" in self._out_features:
                outputs[f"swin{index}"] = self.get_submodule(f"norm{index}")(x).permute(0, 3, 1, 2)
            if "downsample" in stage:
                x = _merge_patches(stage.downsample, x)
        return outputs


def _compute_windows(x: Tensor, size: int, shift: int) -> _Windows:
    """Return the windows of side `size` of `x` [N, H, W, C], after a cyclic `shift` up and left."""
    count, height, width, _ = x.shape
    rows, wrapped_rows, inverse_rows = _compute_axis_indices(height, size, shift, x.device)
    columns, wrapped_columns, inverse_columns = _compute_axis_indices(width, size, shift, x.device)
    images = torch.arange(count, device=x.device)
    # The axes are the image, the window's row and column, and the token's row and column in it.
    row_grid, column_grid = rows[:, None, :, None], columns[None, :, None, :]
    token_indices = (images.view(-1, 1, 1, 1, 1) * height + row_grid) * width + column_grid
    is_padding = (row_grid >= height) | (column_grid >= width)
    padding_index = make_vector([count * height * width], token_indices)
    token_indices = torch.where(is_padding, padding_index, token_indices)
    window_rows = images.view(-1, 1, 1) * rows.shape[0] + inverse_rows[:, None] // size
    window_indices = window_rows * columns.shape[0] + inverse_columns // size
    offsets = inverse_rows[:, None] % size * size + inverse_columns % size
    mask = None
    if shift:
        regions = 2 * wrapped_rows[:, None, :, None] + wrapped_columns[None, :, None, :]
        regions = regions.expand_as(token_indices).reshape(-1, 1, size * size)
        mask = (regions[..., None] != regions[..., None, :]).float() * _MASKED_LOGIT
    return _Windows(token_indices.flatten(), (window_indices * size**2 + offsets).flatten(), mask)


def _compute_axis_indices(
    length: int, size: int, shift: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Pad an axis of `length` to windows of `size`, and shift it.

    Returns:
        The source position [windows, size] of each token; 1 where that wrapped around and else 0;
        and the shifted position [length] of each source position.
    """
    window_count = (length + size - 1) // size
    padded_length = window_count * size
    starts = torch.arange(window_count, device=device)[:, None] * size
    sources = starts + torch.arange(shift, shift + size, device=device)
    wrapped = (sources >= padded_length).long()
    targets = torch.arange(length, device=device) - shift
    targets = targets.where(targets >= 0, targets + padded_length)
    return sources - wrapped * padded_length, wrapped, targets


def _attend(attention: Any, tokens: Tensor, windows: _Windows) -> Tensor:
    """Apply timm's `WindowAttention`, whose linear layers thus skip the padding."""
    head_count, channels = attention.num_heads, attention.dim
    qkv = attention.qkv(F.pad(tokens, (0, 0, 0, 1))).index_select(0, windows.token_indices)
    qkv = qkv.view(-1, attention.window_area, 3, head_count, channels // head_count)
    bias = attention._get_rel_pos_bias()
    bias = bias if windows.mask is None else bias + windows.mask
    query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind(0)
    attended = F.scaled_dot_product_attention(query, key, value, bias.to(qkv.dtype))
    # `reshape` would be traced as a view, which is invalid for the attention of an export.
    attended = attended.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    attended = attended.view(-1, channels)
    return attention.proj(attended.index_select(0, windows.inverse_indices))


def _merge_patches(merging: Any, x: Tensor) -> Tensor:
    """Apply timm's `PatchMerging` to `x` [N, H, W, C] with even sides, as a matrix product."""
    x = torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=3)
    return merging.reduction(merging.norm(x.flatten(0, 2))).unflatten(0, x.shape[:3])


def _drop_position_indices(_: Any, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    """Detection checkpoints store these constants, which timm computes."""
    for name in [name for name in state if name.endswith(".relative_position_index")]:
        del state[name]


@BACKBONE_REGISTRY.register()
def build_swintransformer_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> SwinTransformer:
    pretrained = cfg.MODEL.TIMM.PRETRAINED and not cfg.MODEL.WEIGHTS
    return SwinTransformer(cfg.MODEL.SWIN.SIZE, cfg.MODEL.SWIN.OUT_FEATURES, pretrained=pretrained)
