"""Prints, as HLO, JAX's calls of cuDNN's attention. It runs where JAX is, and needs no GPU.

python cudnn_calls.py DTYPE ROWS HEADS READERS TOKENS HEAD_SIZE
"""

import sys
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn


def both_passes(queries, keys, values, visible, upstream):
    context, backward = jax.vjp(
        lambda *vectors: cudnn.dot_product_attention(*vectors, mask=visible, qkv_layout="BNTH"),
        *(queries, keys, values),
    )
    return context, backward(upstream)


if __name__ == "__main__":
    dtype, (rows, heads, readers, tokens, size) = sys.argv[1], map(int, sys.argv[2:])
    queries, keys = (jax.ShapeDtypeStruct((rows, heads, width, size), dtype) for width in (readers, tokens))
    visible = jax.ShapeDtypeStruct((rows, 1, readers, tokens), bool)
    with mock.patch.multiple(
        cudnn,
        create=True,
        should_export_dbias=lambda *_: False,  # JAX 0.10 asks for a gradient of the mask, and 0.11 does not.
        check_cudnn_version=lambda: 91000,
        check_compute_capability=lambda _: True,
        is_cuda_compute_capability_equal=lambda _: False,
    ):
        traced = jax.jit(both_passes).trace(queries, keys, keys, visible, queries)
        print(traced.lower(lowering_platforms=("cuda",)).as_text("hlo"))
