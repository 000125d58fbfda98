"""FlashAttention's two functions in plain torch, under transformers' own dispatch."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from transformers import PretrainedConfig
from transformers import modeling_flash_attention_utils as dispatch

NAME = "flash_attention_2"


def attend(q, k, v, scale, causal, window):
    """Of one sequence, as [tokens, heads, width]."""
    k, v = (values.repeat_interleave(q.shape[1] // k.shape[1], 1) for values in (k, v))
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    allowed = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
    if window[0] >= 0:
        allowed &= (behind <= window[0]) & (-behind <= window[1])
    heads_first = (values.transpose(0, 1) for values in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, allowed, scale=scale).transpose(
        0, 1
    )


@contextmanager
def use_flash_stand_in(model):
    """Switches the model to FlashAttention. Yields a list that gets the name of each function called."""
    calls = []

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        calls.append("plain")
        return torch.stack(
            [attend(*one, softmax_scale, causal, window_size) for one in zip(q, k, v, strict=True)]
        )

    def flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
    ):
        calls.append("varlen")
        # The real kernel checks only the type, and reads or leaves out memory if the rest is wrong.
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        assert cu_seqlens_k.diff().max() <= max_seqlen_k
        spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        return torch.cat(
            [attend(q[a:b], k[c:d], v[c:d], softmax_scale, causal, window_size) for (a, b), (c, d) in spans]
        )

    cached = [None] * hasattr(dispatch, "_flash_with_kvcache_fn")
    functions = flash_attn_func, flash_attn_varlen_func, *cached, dispatch._pad_input, dispatch._unpad_input
    configs = [getattr(module, "config", None) for module in model.modules()]
    before = [(one, one._attn_implementation) for one in configs if isinstance(one, PretrainedConfig)]
    with patch.dict(vars(dispatch), _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None):
        try:
            for config, _ in before:
                config._attn_implementation_internal = NAME
            yield calls
        finally:
            for config, name in before:
                config._attn_implementation_internal = name
