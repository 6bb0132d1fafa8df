"""One step of beam search. The best n continuations of a batch entry are among the best n of each of its beams."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._request import Request
from .common.blocks import map_blocks
from .common.row_block import RowBlock
from .common.selection import select_stable_topk
from .sample_with_logprobs import compute_kept_logprobs
from .topk import select_topk


def extend_beams(request: Request, scores: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    count_per_beam = min(n, request.logits.shape[2])

    def select_continuations(block: RowBlock, beam_scores: Tensor) -> Sequence[Tensor]:
        ids = select_stable_topk(block.logits, count_per_beam, block.chunk_max)[1]
        return ids, compute_kept_logprobs(block, ids).add_(beam_scores)

    results = map_blocks(request, select_continuations, scores.reshape(-1, 1))
    ids, totals = (result.reshape(len(scores), -1) for result in results)
    top_scores, indices = select_topk(totals, n, True)
    beams, tokens = indices // count_per_beam, ids.gather(1, indices)
    if top_scores.max().item() < math.inf:
        return top_scores, beams, tokens
    if request.raise_on_invalid:
        raise ValueError("scores must not hold NaN or +inf")
    is_valid = top_scores[:, :1] < math.inf  # NaN ranks first
    return top_scores.where(is_valid, math.nan), beams.where(is_valid, -1), tokens.where(is_valid, -1)
