"""A timm vision transformer as a Detectron2 backbone, with a convolutional branch for detail.

Shapes: N images, H x W input pixels, h x w tokens, D embedding channels, C output channels.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.errors import ConfigError
from centernet2.modeling.backbone.timm_features import (
    TimmBackbone,
    create_timm_model,
    get_feature_strides,
)
from centernet2.modeling.backbone.token_pyramid import PyramidLevel, TokenMixer, cast_for_autocast
from centernet2.modeling.defaults import PIXEL_MEAN, PIXEL_STD
from centernet2.modeling.prepare import prepare_module
from centernet2.patches import import_timm

_DEFAULT_BLOCK_COUNT = 4
_DETAIL_FEATURES = ("res2", "res3")


class ViTEncoder(nn.Module):
    """Runs a timm ViT on images of any size, and concatenates the tokens of several blocks.

    timm's own `forward` resamples the position embedding with an antialiased bicubic kernel, whose
    CUDA backward is slow, and copies rotary embeddings from the host in every call.
    """

    def __init__(self, vit: Any, out_blocks: Sequence[int] = (), token_stride: int = 16) -> None:
        """
        Args:
            vit: a timm `VisionTransformer` or `Eva`, from `create_vit`.
                Its classifier and the blocks after the last of `out_blocks` are removed.
            out_blocks: block indices, negative from the end; empty for 4 evenly spaced blocks.
            token_stride: input pixels per token. The image is resized by patch size / stride.
        """
        super().__init__()
        depth = len(vit.blocks)
        if not all(-depth <= index < depth for index in out_blocks):
            raise ConfigError(f"MODEL.VIT.OUT_BLOCKS {out_blocks} exceeds the {depth} blocks.")
        if token_stride <= 0:
            raise ConfigError(f"MODEL.VIT.TOKEN_STRIDE must be positive, not {token_stride}.")
        default_blocks = range(depth - 1, -1, -max(depth // _DEFAULT_BLOCK_COUNT, 1))
        out_blocks = out_blocks or default_blocks[:_DEFAULT_BLOCK_COUNT]
        self.out_blocks = sorted({index % depth for index in out_blocks})
        self.out_channels = len(self.out_blocks) * vit.embed_dim
        self.token_stride = token_stride
        vit.prune_intermediate_layers(self.out_blocks, prune_head=True)
        vit.attn_pool = None
        if isinstance(vit.norm, nn.Identity):  # Models with average pooling normalize after it.
            vit.norm = nn.LayerNorm(vit.embed_dim)
        self.vit = vit
        self._rotary_embeddings: dict[tuple[int, int, torch.device], Tensor] = {}

    def get_layers(self) -> list[list[nn.Parameter]]:
        """Return the parameters of the embeddings, then of each block; the last has the norm's."""
        blocks = [list(block.parameters()) for block in self.vit.blocks]
        blocks[-1] += self.vit.norm.parameters()
        in_blocks = {parameter for block in blocks for parameter in block}
        return [[p for p in self.vit.parameters() if p not in in_blocks], *blocks]

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized RGB `images` [N, 3, H, W] to tokens [N, h, w, out_channels]."""
        vit, stride = self.vit, self.token_stride
        height, width = ((side + stride - 1) // stride for side in images.shape[2:])
        patch_height, patch_width = vit.patch_embed.patch_size
        size = (height * patch_height, width * patch_width)
        tokens = vit.patch_embed(F.interpolate(images, size, mode="bilinear")).flatten(1, 2)

        prefix = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix_tokens = torch.cat(prefix, 1) if prefix else None
        if vit.pos_embed is not None:
            prefix_count = 0 if vit.no_embed_class else vit.num_prefix_tokens
            grid = vit.pos_embed[0, prefix_count:].unflatten(0, vit.patch_embed.grid_size)
            tokens = tokens + resize_position_embedding(grid, height, width).flatten(0, 1)
            if prefix_count:
                prefix_tokens = prefix_tokens + vit.pos_embed[:, :prefix_count]
        if prefix_tokens is not None:
            tokens = torch.cat([prefix_tokens.expand(tokens.shape[0], -1, -1), tokens], 1)
        tokens = vit.norm_pre(tokens)

        block_kwargs = {}
        if getattr(vit, "rope", None) is not None:
            block_kwargs["rope"] = self._get_rotary_embedding(height, width, images.device)
        outputs = []
        for index, block in enumerate(vit.blocks):
            tokens = block(tokens, **block_kwargs)
            if index in self.out_blocks:
                outputs.append(cast_for_autocast(vit.norm(tokens))[:, vit.num_prefix_tokens :])
        return torch.cat(outputs, 2).unflatten(1, (height, width))

    def _get_rotary_embedding(self, height: int, width: int, device: torch.device) -> Tensor:
        if torch.compiler.is_compiling():
            return self.vit.rope.get_embed(shape=(height, width))
        # Entries are never evicted, because captured CUDA graphs hold their addresses.
        if (key := (height, width, device)) not in self._rotary_embeddings:
            with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
                self._rotary_embeddings[key] = self.vit.rope.get_embed(shape=(height, width))
        return self._rotary_embeddings[key]


def resize_position_embedding(grid: Tensor, height: int, width: int) -> Tensor:
    """Resize `grid` [G, G, D] bicubically to a square, and return its top left [height, width, D].

    A token's embedding then is the same whether or not the image is padded to a square, as it is
    in training. The resize is separable, so it takes two small matrix products.
    """
    side = cast(int, torch.sym_max(height, width))  # A SymInt during export.
    with torch.autocast(grid.device.type, enabled=False):
        row_weights = _compute_bicubic_weights(grid, 0, side, height)
        column_weights = _compute_bicubic_weights(grid, 1, side, width)
        rows = (row_weights @ grid.flatten(1)).unflatten(1, grid.shape[1:])
        return column_weights @ rows


def _compute_bicubic_weights(grid: Tensor, dim: int, new_size: int, row_count: int) -> Tensor:
    """Return the first `row_count` rows of the matrix that resizes `dim` to `new_size`."""
    old_size = grid.shape[dim]
    identity = torch.eye(old_size, dtype=grid.dtype, device=grid.device)
    weights = F.interpolate(identity[None, None], (new_size, old_size), mode="bicubic")[0, 0]
    return weights[torch.arange(row_count, device=grid.device)]


class ViTBackbone(Backbone):
    """Outputs `res2` to `res5`, at strides 4 to 32, from a ViT and an optional detail branch.

    Attributes:
        cached_features: if set, `forward` uses these instead of calling `extract_features`.
    """

    cached_features: dict[str, Tensor] | None = None
    input_scale: Tensor
    input_shift: Tensor

    def __init__(
        self,
        encoder: ViTEncoder,
        detail: TimmBackbone | None = None,
        *,
        out_features: Sequence[str] = ("res3", "res4", "res5"),
        output_stride: int = 32,
        out_channels: int = 256,
        num_convs: int = 1,
        mixer_channels: int = 0,
        num_mixer_convs: int = 1,
        bottom_up_path: bool = False,
        outputs_tokens: bool = False,
        is_detail_pretrained: bool = True,
        input_format: str = "BGR",
        input_mean: Sequence[float] = PIXEL_MEAN,
        input_std: Sequence[float] = PIXEL_STD,
    ) -> None:
        """
        Args:
            encoder: the transformer.
            detail: a CNN whose outputs are added to the outputs of the same names, or None. A
                single output may be finer than all of those, and is then added to the first.
            out_features: the names of the outputs.
            output_stride: the maximum stride of any output.
            out_channels: channels of each output.
            num_convs: residual 3x3 convolutions on each output.
            mixer_channels, num_mixer_convs: the width and depth of a `TokenMixer`; 0 for none.
            bottom_up_path: add each output, average-pooled, to the next coarser one.
            outputs_tokens: also output "tokens" [N, D, h, w], those of the last block.
            is_detail_pretrained: whether `get_pretrained_layers` includes `detail`.
            input_format: "BGR" or "RGB".
            input_mean, input_std: the normalization that the detector has applied to the input.
        """
        super().__init__()
        self.encoder, self.detail = encoder, detail
        self._is_detail_pretrained = is_detail_pretrained
        self._out_features = list(out_features)
        self._out_feature_strides = get_feature_strides(out_features, output_stride)
        self._out_feature_channels = dict.fromkeys(out_features, out_channels)
        self._has_bottom_up_path = bottom_up_path
        self.mixer = None
        if mixer_channels:
            self.mixer = TokenMixer(encoder.out_channels, mixer_channels, num_mixer_convs)
        detail_shapes = detail.output_shape() if detail else {}
        self._detail_sources = {
            name if name in out_features else out_features[0]: name for name in detail_shapes
        }
        self.levels = nn.ModuleDict()
        for name, stride in self._out_feature_strides.items():
            source = self._detail_sources.get(name)
            shape = detail_shapes[source] if source else ShapeSpec(channels=0, stride=stride)
            self.levels[name] = PyramidLevel(
                token_channels=mixer_channels or encoder.out_channels,
                detail_channels=shape.channels,
                detail_stride=stride // shape.stride,
                out_channels=out_channels,
                upscale_factor=max(round(encoder.token_stride / stride), 1),
                num_convs=num_convs,
            )

        self._token_channels = encoder.vit.embed_dim if outputs_tokens else 0

        # One affine map from the detector's normalization to the ViT's, in RGB order.
        self._is_bgr = input_format == "BGR"
        mean, std = (torch.tensor(values).float() for values in (input_mean, input_std))
        if self._is_bgr:
            mean, std = mean.flip(0), std.flip(0)
        pretrained_cfg = encoder.vit.pretrained_cfg
        vit_mean, vit_std = (255 * torch.tensor(pretrained_cfg[key]) for key in ("mean", "std"))
        for name, values in (("input_scale", std), ("input_shift", mean - vit_mean)):
            self.register_buffer(name, (values / vit_std).view(3, 1, 1), persistent=False)
        prepare_module(self)

    @property
    def size_divisibility(self) -> int:
        return max(self._out_feature_strides.values())

    def output_shape(self) -> dict[str, ShapeSpec]:
        shapes = super().output_shape()
        if self._token_channels:
            shapes["tokens"] = ShapeSpec(self._token_channels, stride=self.encoder.token_stride)
        return shapes

    def get_pretrained_layers(self) -> list[list[nn.Parameter]]:
        """Return the pretrained parameters by layer, from input to output, for LR decay."""
        layers = self.encoder.get_layers()
        if self.detail and self._is_detail_pretrained:
            layers[-1] += self.detail.parameters()
        return layers

    @property
    def is_frozen(self) -> bool:
        """Whether `extract_features` has no trainable parameters."""
        modules: list[nn.Module] = [self.encoder, self.detail] if self.detail else [self.encoder]
        return not any(p.requires_grad for module in modules for p in module.parameters())

    def extract_features(self, x: Tensor) -> dict[str, Tensor]:
        """Return the pretrained networks' feature maps of `x` [N, 3, H, W], by name."""
        rgb = x.flip(1) if self._is_bgr else x
        tokens = self.encoder(torch.addcmul(self.input_shift, rgb, self.input_scale))
        return {"tokens": tokens.permute(0, 3, 1, 2), **(self.detail(x) if self.detail else {})}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Map `x` [N, 3, H, W] to feature maps [N, C, ceil(H / stride), ceil(W / stride)]."""
        features = self.cached_features or self.extract_features(x)
        tokens = features["tokens"].permute(0, 2, 3, 1)
        if self.mixer is not None:
            tokens = self.mixer(tokens)
        outputs: dict[str, Tensor] = {}
        finer, finer_stride = None, 1
        for name, level in self.levels.items():
            stride, factor = self._out_feature_strides[name], cast(int, level.upscale_factor)
            size = tuple((side + stride - 1) // stride for side in x.shape[2:])
            # The strides are compared too, because an export's sizes could be equal by chance.
            has_size = (
                stride * factor == self.encoder.token_stride
                and self.size_divisibility % self.encoder.token_stride == 0
                and size == tuple(side * factor for side in tokens.shape[1:3])
            )
            detail = features[self._detail_sources[name]] if name in self._detail_sources else None
            output = level(tokens, detail, None if has_size else size)
            if self._has_bottom_up_path and finer is not None:
                output = output + F.avg_pool2d(finer, stride // finer_stride)
            outputs[name], finer, finer_stride = output, output, stride
        if self._token_channels:
            outputs["tokens"] = features["tokens"][:, -self._token_channels :]
        return outputs


def create_vit(name: str, pretrained: bool = True, drop_path_rate: float = 0.0) -> Any:
    """Create a timm vision transformer for `ViTEncoder`.

    Args:
        name: timm's name, such as "vit_small_patch14_dinov2".
        pretrained: download the weights.
        drop_path_rate: stochastic depth rate of the last block.
    """
    import_timm()  # Deferred: importing timm takes a second.
    from timm.models import Eva, VisionTransformer

    if not 0 <= drop_path_rate < 1:
        raise ConfigError(f"MODEL.VIT.DROP_PATH_RATE must be in [0, 1), not {drop_path_rate}.")
    kwargs = {"dynamic_img_size": True, "drop_path_rate": drop_path_rate, "num_classes": 0}
    # The meta device allocates nothing, so an unsupported model fails before its download.
    with torch.device("meta"):
        vit = create_timm_model(name, pretrained=False, **kwargs)
    if type(vit) not in (VisionTransformer, Eva) or getattr(vit, "rope_mixed", False):
        raise ConfigError(
            f"MODEL.TIMM.NAME: '{name}' is not a plain vision transformer with absolute or axial "
            "rotary position embeddings. Use build_p67_timm_fpn_backbone for it."
        )
    return create_timm_model(name, pretrained, **kwargs)


@BACKBONE_REGISTRY.register()
def build_vit_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ViTBackbone:
    """Build the backbone that `MODEL.TIMM` and `MODEL.VIT` describe."""
    timm_cfg, vit_cfg = cfg.MODEL.TIMM, cfg.MODEL.VIT
    downloads_weights = timm_cfg.PRETRAINED and not cfg.MODEL.WEIGHTS
    input_kwargs = {
        "input_format": cfg.INPUT.FORMAT,
        "input_mean": cfg.MODEL.PIXEL_MEAN,
        "input_std": cfg.MODEL.PIXEL_STD,
    }
    vit = create_vit(timm_cfg.NAME, downloads_weights, vit_cfg.DROP_PATH_RATE)
    encoder = ViTEncoder(vit, vit_cfg.OUT_BLOCKS, vit_cfg.TOKEN_STRIDE)
    if timm_cfg.PRETRAINED and vit_cfg.FREEZE_BLOCKS > 0:
        for layer in encoder.get_layers()[: vit_cfg.FREEZE_BLOCKS + 1]:
            for parameter in layer:
                parameter.requires_grad_(False)

    detail = None
    is_detail_pretrained = timm_cfg.PRETRAINED and vit_cfg.DETAIL_PRETRAINED
    detail_features = [name for name in timm_cfg.OUT_FEATURES if name in _DETAIL_FEATURES]
    detail_features = list(vit_cfg.DETAIL_FEATURES) or detail_features
    if vit_cfg.DETAIL_NAME and detail_features:
        detail = TimmBackbone(
            vit_cfg.DETAIL_NAME,
            out_features=detail_features,
            pretrained=downloads_weights and is_detail_pretrained,
            freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT if is_detail_pretrained else 0,
            freeze_batch_norm=timm_cfg.FREEZE_BATCH_NORM and is_detail_pretrained,
            prune=True,
            **input_kwargs,
        )
    return ViTBackbone(
        encoder,
        detail,
        out_features=timm_cfg.OUT_FEATURES,
        output_stride=timm_cfg.OUTPUT_STRIDE,
        out_channels=vit_cfg.OUT_CHANNELS,
        num_convs=vit_cfg.NUM_CONVS,
        mixer_channels=vit_cfg.MIXER_CHANNELS,
        num_mixer_convs=vit_cfg.NUM_MIXER_CONVS,
        bottom_up_path=vit_cfg.BOTTOM_UP_PATH,
        outputs_tokens=cfg.MODEL.ROI_HEADS.PROTOTYPES,
        is_detail_pretrained=is_detail_pretrained,
        **input_kwargs,
    )
