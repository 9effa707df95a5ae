"""Depthwise convolutions whose gradients stay on the CPU's fast kernels.

oneDNN falls back to loops 20 to 100 times slower for the weight gradient of a kernel wider than
three, and for the input gradient of a stride in bf16. Both are reduced to its fast cases.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

_MAX_FAST_WIDTH = 3


def install_depthwise_kernels(network: nn.Module) -> None:
    """Replace the backward pass of the depthwise layers. Weights and results are unchanged."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and is_standard_depthwise(layer):
            layer.__class__ = _DepthwiseConv2d


def is_standard_depthwise(layer: nn.Conv2d) -> bool:
    """Return whether `layer` is depthwise, with an odd square kernel and "same" zero padding."""
    size, stride = layer.kernel_size[0], layer.stride[0]
    return (
        layer.groups == layer.in_channels == layer.out_channels > 1
        and (layer.kernel_size, layer.stride) == ((size, size), (stride, stride))
        and (size % 2, layer.padding, layer.dilation) == (1, (size // 2, size // 2), (1, 1))
        and layer.padding_mode == "zeros"
    )


class _DepthwiseConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu):
            return super().forward(input)
        if torch.is_autocast_enabled("cpu"):
            input = input.to(torch.get_autocast_dtype("cpu"))
        kernels = self.weight.to(input.dtype)
        # On a small feature map, the kernel's outer taps only multiply padding, so crop them.
        if (trim := kernels.shape[2] // 2 + 1 - max(input.shape[2:])) > 0:
            kernels = kernels[..., trim:-trim, trim:-trim]
        output = _DepthwiseFunction.apply(input, kernels, self.stride[0])
        return output if self.bias is None else output + self.bias.to(input.dtype)[:, None, None]


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, kernels: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(images, kernels)
        ctx.stride = stride
        padding = kernels.shape[2] // 2
        return functional.conv2d(images, kernels, None, stride, padding, groups=len(kernels))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        images, kernels = ctx.saved_tensors
        input_gradient = _compute_input_gradient(images, kernels, gradient, ctx.stride)
        kernel_gradient = _compute_kernel_gradient(images, kernels.shape[2], gradient, ctx.stride)
        return input_gradient, kernel_gradient, None


def compute_convolution_input_gradient(
    images: Tensor, kernels: Tensor, gradient: Tensor, stride: int
) -> Tensor:
    """Return the gradient for `images` of a convolution with square `kernels` and "same" padding.

    `torch.nn.grad.conv2d_input` would first fill a placeholder of the size of `images`.
    """
    padding, groups = kernels.shape[2] // 2, images.shape[1] // kernels.shape[1]
    return torch.ops.aten.convolution_backward(
        gradient,
        images,
        kernels,
        bias_sizes=None,
        stride=[stride, stride],
        padding=[padding, padding],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=groups,
        output_mask=[True, False, False],
    )[0]


def _compute_input_gradient(
    images: Tensor, kernels: Tensor, gradient: Tensor, stride: int
) -> Tensor:
    """Treat a strided bf16 convolution as one of stride 1 with a zero-dilated `gradient`."""
    padding, channels = kernels.shape[2] // 2, len(kernels)
    if stride > 1 and gradient.dtype == torch.float32:
        return compute_convolution_input_gradient(images, kernels, gradient, stride)
    if stride > 1:
        dilated_grad = torch.zeros_like(images)
        dilated_grad[..., ::stride, ::stride] = gradient
        gradient = dilated_grad
    return functional.conv2d(gradient, kernels.flip(2, 3), padding=padding, groups=channels)


def _compute_kernel_gradient(images: Tensor, size: int, gradient: Tensor, stride: int) -> Tensor:
    """Compute a wide kernel's gradient in narrow strips, over horizontally shifted `images`."""
    padding, channels = size // 2, images.shape[1]
    # oneDNN's bf16 kernel returns garbage for a map that is one pixel wide.
    if is_narrow := images.shape[3] <= max(padding, 1):
        images, gradient = images.float(), gradient.float()
    if is_narrow or size <= _MAX_FAST_WIDTH <= images.shape[2]:
        shape = channels, 1, size, size
        return conv2d_weight(images, shape, gradient, stride, padding, groups=channels)
    strips = []
    for start in range(0, size, _MAX_FAST_WIDTH):
        width = min(_MAX_FAST_WIDTH, size - start)
        left, right = padding - start, start + width - 1 - padding
        padded_images = functional.pad(images, (left, right, padding, padding))
        shape = channels, 1, size, width
        strips.append(conv2d_weight(padded_images, shape, gradient, stride, groups=channels))
    return torch.cat(strips, 3)
