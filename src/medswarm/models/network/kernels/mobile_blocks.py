"""Fewer passes over the wide tensors of timm's MnasNet and EfficientNet blocks, on a CPU.

CPU training is bound by memory bandwidth. Weights and results differ only by rounding.
"""

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from medswarm.models.network.kernels.depthwise import compute_convolution_input_gradient

# Above these channel counts, the input covariance costs more than the memory passes that it saves.
_MAX_FLOAT32_INPUT_CHANNELS, _MAX_BF16_INPUT_CHANNELS = 112, 24
# The variances cost the same for any batch, so small maps of many channels are not folded.
_MIN_ROWS_PER_CHANNEL = 16


def install_block_kernels(network: nn.Module) -> None:
    """Replace squeeze-excite blocks and ReLUs, and fold batch norms into expansion convolutions."""
    for block in network.modules():
        if type(block) is SqueezeExcite:
            block.__class__ = _SqueezeExcite
        elif type(block) is InvertedResidual and _is_foldable(block.conv_pw, block.bn1):
            block.conv_pw.__class__, block.bn1.__class__ = _FoldedExpansionConv, _FoldedNorm
            vars(block.conv_pw)["norm"] = block.bn1  # not as a child, which would save it twice
        if type(block) in (DepthwiseSeparableConv, InvertedResidual):
            for norm in block.children():
                # These ReLUs precede a convolution, so nothing else holds their output's gradient.
                is_inner = norm is block.bn1 or type(block) is InvertedResidual
                if is_inner and isinstance(norm, BatchNormAct2d) and type(norm.act) is nn.ReLU:
                    norm.act.__class__ = _InPlaceRelu


def _is_foldable(conv: nn.Module, norm: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.groups, conv.bias) == ((1, 1), (1, 1), 1, None)
        and conv.in_channels <= conv.out_channels // 3
        and type(norm) is BatchNormAct2d
        and norm.momentum is not None
    )


class _SqueezeExcite(SqueezeExcite):
    def forward(self, x: Tensor) -> Tensor:
        # In NHWC order, the gradient of a sum is a channels-last view. That of a mean is a copy.
        channel_means = x.permute(0, 2, 3, 1).sum((1, 2))[..., None, None] / x[0, 0].numel()
        return x * self.gate(self.conv_expand(self.act1(self.conv_reduce(channel_means))))


class _InPlaceRelu(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return _InPlaceReluFunction.apply(input)


class _InPlaceReluFunction(torch.autograd.Function):
    """A ReLU that overwrites its input in the forward pass, and its gradient in the backward."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        ctx.mark_dirty(maps.relu_())
        ctx.save_for_backward(maps)
        return maps

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (maps,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward.grad_input(gradient, maps, 0, grad_input=gradient)


class _FoldedExpansionConv(nn.Conv2d):
    """A 1×1 convolution with the batch norm after it folded into its weights.

    The wide output Wx has the mean Wμ and the variances diag(WΣWᵀ), where μ and Σ are those of the
    narrow input.
    """

    norm: Any

    def forward(self, input: Tensor) -> Tensor:
        norm = self.norm
        if not (norm.training and input.is_cpu):
            return super().forward(input)
        rows, is_bf16 = _flatten_pixels(input), torch.is_autocast_enabled("cpu")
        max_channels = _MAX_BF16_INPUT_CHANNELS if is_bf16 else _MAX_FLOAT32_INPUT_CHANNELS
        if self.in_channels > min(max_channels, len(rows) / _MIN_ROWS_PER_CHANNEL):
            return nn.BatchNorm2d.forward(norm, super().forward(input))
        with torch.autocast("cpu", enabled=False):
            matrix = self.weight.flatten(1)
            input_mean, covariance = _Moments.apply(rows)
            mean, variance = matrix @ input_mean, (matrix @ covariance * matrix).sum(1).clamp_min(0)
            scale = norm.weight * (variance + norm.eps).rsqrt()
            with torch.no_grad():
                norm.running_mean.lerp_(mean, norm.momentum)
                norm.running_var.lerp_(variance * len(rows) / (len(rows) - 1), norm.momentum)
                norm.num_batches_tracked.add_(1)
        folded_weight = self.weight * scale.view(-1, 1, 1, 1)
        convolve: Any = functional.conv2d if is_bf16 else _PointwiseConvolution.apply
        return convolve(input, folded_weight, norm.bias - scale * mean)


def _flatten_pixels(maps: Tensor) -> Tensor:
    """Return [N, C, H, W] `maps` as [N·H·W, C] rows, which is a view if they are channels-last."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


class _PointwiseConvolution(torch.autograd.Function):
    """A 1×1 convolution whose weight and bias gradients take one pass, where oneDNN takes two."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return functional.conv2d(maps, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps, weight = ctx.saved_tensors
        # The bias is the weight of a constant input channel.
        rows = functional.pad(_flatten_pixels(maps), (0, 1), value=1)
        products = rows.T @ _flatten_pixels(gradient)
        input_gradient = compute_convolution_input_gradient(maps, weight, gradient, stride=1)
        return input_gradient, products[:-1].T[..., None, None], products[-1]


class _Moments(torch.autograd.Function):
    """The mean and covariance of [N, C] rows, in single precision."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        deviations = rows.to(torch.float32, copy=True)
        mean = deviations.mean(0)
        deviations -= mean
        ctx.save_for_backward(rows, mean)
        return mean, deviations.T @ deviations / len(rows)

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, covariance_gradient: Tensor) -> Tensor:
        rows, mean = ctx.saved_tensors
        slope = (covariance_gradient + covariance_gradient.T) / len(rows)
        offset = mean_gradient / len(rows) - mean @ slope
        return torch.addmm(offset.to(rows.dtype), rows, slope.to(rows.dtype))


class _FoldedNorm(BatchNormAct2d):
    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(x)) if self.training and x.is_cpu else super().forward(x)
