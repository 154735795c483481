"""The layers that turn a vision transformer's tokens into a feature pyramid.

Shapes: N images, h x w tokens, C output channels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def cast_for_autocast(tensor: Tensor) -> Tensor:
    """Cast a norm's float32 output once, and not in each of the layers that read it."""
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of [N, C, H, W]. Unlike GroupNorm, padding does not affect it."""

    def forward(self, x: Tensor) -> Tensor:
        return cast_for_autocast(super().forward(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def _build_convs(channels: int, count: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), ChannelNorm(channels), nn.GELU())
        for _ in range(count)
    )


class TokenMixer(nn.Module):
    """Narrows the tokens and mixes neighbors, once for all levels and on the coarse token grid."""

    def __init__(self, in_channels: int, out_channels: int, num_convs: int) -> None:
        super().__init__()
        self.projection = nn.Linear(in_channels, out_channels)
        self.norm = ChannelNorm(out_channels)
        self.convs = _build_convs(out_channels, num_convs)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [N, h, w, in_channels] to [N, h, w, out_channels]."""
        x = self.norm(self.projection(tokens).permute(0, 3, 1, 2))
        for conv in self.convs:
            x = x + conv(x)
        return x.permute(0, 2, 3, 1)


class PyramidLevel(nn.Module):
    """Projects tokens to one stride, adds the detail branch's features, and refines the sum."""

    def __init__(
        self,
        *,
        token_channels: int,
        detail_channels: int,
        out_channels: int,
        upscale_factor: int,
        num_convs: int,
        detail_stride: int = 1,
    ) -> None:
        """
        Args:
            token_channels: channels of the concatenated tokens.
            detail_channels: channels of the detail branch for this level; 0 if it has none.
            out_channels: channels of the output.
            upscale_factor: each token predicts this many locations per side, as a transposed
                convolution would.
            num_convs: number of residual 3x3 convolutions.
            detail_stride: locations of the detail features per output location, per side.
        """
        super().__init__()
        self.upscale_factor = upscale_factor
        self.projection = nn.Linear(token_channels, out_channels * upscale_factor**2)
        # Equal weights start as nearest-neighbor upsampling, with no checkerboard pattern.
        for parameter in self.projection.parameters():
            parameter.data.copy_(torch.cat([parameter.data[:out_channels]] * upscale_factor**2))
        self.norm = ChannelNorm(out_channels)
        self.detail_projection = None
        if detail_channels:
            self.detail_projection = nn.Sequential(
                nn.Conv2d(detail_channels, out_channels, detail_stride, detail_stride),
                ChannelNorm(out_channels),
            )
        self.convs = _build_convs(out_channels, num_convs)

    def forward(
        self, tokens: Tensor, detail: Tensor | None, size: tuple[int, ...] | None
    ) -> Tensor:
        """
        Args:
            tokens: [N, h, w, token_channels].
            detail: [N, detail_channels, *`detail_stride` times the output size], or None.
            size: the output's height and width; None if the upscaled tokens have that size.

        Returns:
            [N, C, output height, output width].
        """
        factor = self.upscale_factor
        x = self.projection(tokens).unflatten(3, (factor, factor, -1))
        x = x.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        if size is not None:
            x = F.interpolate(x, size, mode="bilinear")
        x = self.norm(x)
        if self.detail_projection is not None:
            x = x + self.detail_projection(detail)
        for conv in self.convs:
            x = x + conv(x)
        return x
