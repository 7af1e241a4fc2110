"""Where torch's core picks a kernel by the device, these make CUDA's choice. It decides speed and memory."""

import torch
from torch.nn import functional

aten = torch.ops.aten


def _dropout(gpu, tensor, p=0.5, training=True, inplace=False):
    return torch.native_dropout(tensor, p, True)[0] if training and p else tensor


def _log_softmax(gpu, tensor, dim, dtype=None):
    if (tensor.dtype, dtype) == (torch.float16, torch.float32):
        return aten._log_softmax(tensor, dim, True)
    return tensor.log_softmax(dim, dtype=dtype)


def _attention(
    gpu, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    tensors, narrow = (query, key, value), query.dtype != torch.float32
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
    cudnn = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    flash = gpu.capability >= (8, 0) and not (gpu.capability[1] and 192 < query.shape[-1] <= 224)
    flash = flash and query.shape[-1] <= 256
    if narrow and cudnn and gpu.capability[0] in (9, 10):
        kernel, options = aten._scaled_dot_product_cudnn_attention, (bias, True)
    elif narrow and flash and bias is None:
        kernel, options = aten._scaled_dot_product_flash_attention, ()
    elif query.shape[1] == key.shape[1]:
        kernel, options = aten._scaled_dot_product_efficient_attention, (bias, True)
    else:
        gpu.on_kernel("_scaled_dot_product_attention_math")
        return functional.scaled_dot_product_attention(
            *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return kernel(*tensors, *options, dropout_p, is_causal, scale=scale)[0]


CHOSEN_BY_DEVICE = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
    torch.Tensor.log_softmax: _log_softmax,
}


def check_fused_lists(*lists):
    """A fused optimizer on CUDA walks a weight, its gradient and its moments with one index."""
    for tensors in zip(*lists, strict=True):
        strides = {tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n != 1) for t in tensors}
        if len(strides) > 1 or len({(each.shape, each.dtype) for each in tensors}) > 1:
            raise RuntimeError("A weight, its gradient and its moments must have one type and layout.")
