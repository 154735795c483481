"""The Hourglass-52 triplet network in eager PyTorch, from an official state dict."""

import torch
from torch.nn import functional as F


class EagerTripletModel:
    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        self.weights = {name.removeprefix("module."): value for name, value in weights.items()}

    def apply_conv(self, x, name, stride=1):
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return F.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2)

    def apply_conv_norm(self, x, name, conv, norm, stride=1):
        keys = ("running_mean", "running_var", "weight", "bias")
        statistics = [self.weights[f"{name}.{norm}.{key}"] for key in keys]
        return F.batch_norm(self.apply_conv(x, f"{name}.{conv}", stride), *statistics)

    def apply_conv_block(self, x, name, stride=1):
        return self.apply_conv_norm(x, name, "conv", "bn", stride).relu_()

    def apply_residual_blocks(self, x, *names, stride=1):
        for name in names:
            y = self.apply_conv_norm(
                self.apply_conv_norm(x, name, "conv1", "bn1", stride).relu_(), name, "conv2", "bn2"
            )
            if f"{name}.skip.0.weight" in self.weights:
                x = self.apply_conv_norm(x, name, "skip.0", "skip.1", stride)
            x, stride = (x + y).relu_(), 1
        return x

    def apply_hourglass(self, x, name):
        if f"{name}.0.conv1.weight" in self.weights:
            return self.apply_residual_blocks(x, *(f"{name}.{index}" for index in range(4)))
        low = self.apply_residual_blocks(x, f"{name}.low1.0", f"{name}.low1.1", stride=2)
        low = self.apply_residual_blocks(
            self.apply_hourglass(low, f"{name}.low2"), f"{name}.low3.0", f"{name}.low3.1"
        )
        return self.apply_residual_blocks(x, f"{name}.up1.0", f"{name}.up1.1") + F.interpolate(
            low, scale_factor=2.0
        )

    def apply_keypoint_pooling(self, x, keypoint_type):
        def cumulative_max(features, dim):
            if keypoint_type == "br":
                return features.cummax(dim).values
            return features.flip(dim).cummax(dim).values.flip(dim)

        name, pooled = f"{keypoint_type}_cnvs.0", []
        for number, dim, other_dim in ((1, 2, 3), (2, 3, 2)):
            edge = self.apply_conv_block(x, f"{name}.p{number}_conv1")
            if keypoint_type == "ct":
                pooled.append(edge.amax(dim, keepdim=True))
            else:
                inside = cumulative_max(
                    self.apply_conv_block(x, f"{name}.look_conv{number}"), other_dim
                )
                pooled.append(
                    cumulative_max(
                        self.apply_conv(edge + inside, f"{name}.P{number}_look_conv"), dim
                    )
                )
        y = self.apply_conv_norm(sum(pooled), name, "p_conv1", "p_bn1") + self.apply_conv_norm(
            x, name, "conv1", "bn1"
        )
        return self.apply_conv_block(y.relu_(), f"{name}.conv2")

    def __call__(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the eight output maps by name, for padded, normalized images [N, 3, H, W]."""
        x = self.apply_residual_blocks(
            self.apply_conv_block(x, "pre.0", stride=2), "pre.1", stride=2
        )
        x, outputs = self.apply_conv_block(self.apply_hourglass(x, "kps.0"), "cnvs.0"), {}
        for keypoint_type in ("tl", "br", "ct"):
            features = self.apply_keypoint_pooling(x, keypoint_type)
            for head in ("heats", "regrs") if keypoint_type == "ct" else ("heats", "regrs", "tags"):
                hidden = self.apply_conv(features, f"{keypoint_type}_{head}.0.0.conv").relu_()
                outputs[f"{keypoint_type}_{head}"] = self.apply_conv(
                    hidden, f"{keypoint_type}_{head}.0.1"
                )
        return outputs
