"""Samples from each row of weights."""

from functools import partial

import torch
from torch import Tensor, float32, int64

from .._ops.random import draw_random_bits
from .._request import ROW_STEP
from ..kernels import multinomial as kernels
from .reduction import MAX_SHORT_ROW
from .runtime.context import INTEGER, LaunchContext
from .runtime.launch import Launches
from .runtime.layout import NO_WORKSPACE, STATS
from .runtime.plan import KernelSpec
from .runtime.shapes import map_blocks, map_chunks, map_samples, map_score_checks, map_short_samples
from .topk import MAX_POPPED_K, select_topk

_REDUCE_WEIGHTS = KernelSpec(kernels.reduce_weights_kernel, (), partial(map_chunks, name="reduce"))
_SAMPLE_ONE_CHUNK = KernelSpec(kernels.sample_chunks_kernel, (1,), map_samples, 80)
_SAMPLE_CHUNKS = KernelSpec(kernels.sample_chunks_kernel, (kernels.SAMPLE_BLOCK_SIZE.value,), map_samples, 128)
_SAMPLE_ONE, _SAMPLE_WITH_REPLACEMENT, _SAMPLE_WITHOUT_REPLACEMENT = (
    KernelSpec(kernels.sample_short_weights_kernel, (count,), map_short_samples)
    for count in (1, kernels.SAMPLE_BLOCK_SIZE.value, 0)
)
_WRITE_SCORES = KernelSpec(kernels.write_scores_kernel, (), partial(map_blocks, name="write"))
_CHECK_SCORES = KernelSpec(kernels.check_scores_kernel, (), map_score_checks)


def sample_from_weights(weights: Tensor, count: int, replacement: bool, generator: torch.Generator | None) -> Tensor:
    is_short, is_independent = weights.shape[-1] <= MAX_SHORT_ROW, replacement or count == 1
    context = LaunchContext(weights, STATS if is_independent and not is_short else NO_WORKSPACE, item_count=count)
    # The seed is drawn before the first launch, because the second reads it without waiting for its predecessor.
    seed = draw_random_bits((), weights, generator)
    rng_arguments = *context.encode_settings((seed, 0), (INTEGER, INTEGER)), ROW_STEP, 0, 0
    if not (is_independent or (is_short and count <= MAX_POPPED_K)):
        scores = weights.new_empty(weights.shape, dtype=float32)
        context.plan.launch({_WRITE_SCORES: (context.batch, rng_arguments, scores)})
        top_scores, tokens = select_topk(scores, count, True)
        context.plan.launch({_CHECK_SCORES: (top_scores, context.plan.layout.row_count, count, tokens)})
        return tokens

    launches: Launches = {}
    if is_short:
        spec = _SAMPLE_ONE if count == 1 else _SAMPLE_WITH_REPLACEMENT if replacement else _SAMPLE_WITHOUT_REPLACEMENT
    else:
        spec = _SAMPLE_ONE_CHUNK if count == 1 else _SAMPLE_CHUNKS
        launches[_REDUCE_WEIGHTS] = (context.batch,)
    tokens = weights.new_empty(*weights.shape[:-1], count, dtype=int64)
    launches[spec] = context.batch, rng_arguments, count, tokens
    context.plan.launch(launches)
    return tokens
