"""Group normalization with a fused ReLU."""

from torch import Tensor, nn

from centernet2.ops.kernels import can_use_triton


class OptimizedGroupNorm(nn.GroupNorm):
    """An affine `nn.GroupNorm` that keeps channels-last features channels-last on a GPU."""

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        """Normalize `x` [N, C, ...], then apply ReLU if `relu`."""
        if x.dim() == 4 and can_use_triton(x):
            from centernet2.ops.kernels.triton_group_norm import group_norm

            return group_norm(x, self.num_groups, self.weight, self.bias, self.eps, relu)
        y = super().forward(x)
        return y.relu_() if relu else y
