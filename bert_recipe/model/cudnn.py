"""cuDNN's flash attention, which XLA reaches only through two custom calls.

The calls are those that JAX emits for the same shapes. They have not been run on a GPU, so a run that uses
them begins with `attention_check.py`.
"""

import json
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_custom_call_v2

from bert_recipe.errors import UserError
from bert_recipe.model import ops

_FORWARD, _BACKWARD = "__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"
# The axis that each product sums over, in its left and in its right operand.
_SUMMED_AXES = {
    _FORWARD: {"bmm1": (3, 3), "bmm2": (3, 2)},
    _BACKWARD: {
        "bmm1_grad_gemm1": (2, 2),
        "bmm1_grad_gemm2": (3, 2),
        "bmm2_grad_gemm1": (2, 2),
        "bmm2_grad_gemm2": (3, 3),
    },
}
_HIDDEN_SCORE = -3e4  # Within float16's range.


def attend(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
    """The context for vectors of `[R, N, width, D]`, where `visible` is `[R, 1, readers, tokens]`."""
    _require_static_shapes(queries, keys)
    bias = tf.cast(tf.where(visible, 0.0, _HIDDEN_SCORE), queries.dtype)

    @tf.custom_gradient
    def fused(*vectors: tf.Tensor) -> tuple[tf.Tensor, ops.Gradient]:
        specs = [tf.TensorSpec.from_tensor(part) for part in vectors]
        context, log_totals = _call(_FORWARD, [*vectors, bias], [specs[0], tf.TensorSpec(queries.shape[:3])])
        return context, lambda upstream: _call(
            _BACKWARD, [*vectors, log_totals, upstream, bias, context], specs
        )

    return fused(queries, keys, values)


def _require_static_shapes(*vectors: tf.Tensor) -> None:
    if not (ops.is_tracing_for_xla() and all(part.shape.is_fully_defined() for part in vectors)):
        raise UserError(
            'attention="cudnn" needs a function with jit_compile=True that is traced for each shape of batch.'
        )


def _call(target: str, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    queries, keys = operands[:2]
    settings = {
        "algorithm": {
            "math_type": "TENSOR_OP_MATH",
            "tuning_knobs": {"17": "1", "24": "0"},
            "is_cudnn_frontend": True,
            "workspace_size": "0",
        },
        "is_flash_attention": True,
        "fmha_scale": 1.0,  # The queries are scaled already.
        "mask_type": "NO_MASK",
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": {
            "element_type": {tf.float16: "F16", tf.bfloat16: "BF16"}[queries.dtype],
            "dimensions": [str(size) for size in (*queries.shape[:3], keys.shape[2])],
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": list("3210")},
        },
    }
    for product, (left, right) in _SUMMED_AXES[target].items():
        settings[f"{product}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [str(left)],
            "rhs_contracting_dimensions": [str(right)],
            **{f"{side}_batch_dimensions": ["0", "1"] for side in ("lhs", "rhs")},
        }
    specs = [*results, tf.TensorSpec([0], tf.uint8)]  # XLA gives this workspace the size that cuDNN asks for.
    return xla_custom_call_v2(
        operands,
        call_target_name=target,
        backend_config=json.dumps({"cudnn_fmha_backend_config": settings}),
        has_side_effect=False,
        result_dtypes=[spec.dtype for spec in specs],
        result_shapes=[spec.shape for spec in specs],
    )[:-1]
