"""The kept set as a threshold, as masked logits and as probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._logprob_math import scatter_columns
from .._request import FILTER_MARGIN, Request, get_adjusted_dtype
from .common.blocks import copy_column, map_blocks
from .common.chunks import gather_values, reduce_chunks
from .common.kept_set import dispatch_rows, search_cutoff, select_candidates
from .common.row_block import Cutoff, RowBlock, sum_rows
from .topk import select_topk


def find_threshold(request: Request) -> tuple[Tensor, Tensor]:
    logit, token = map_blocks(request, lambda block: dispatch_rows(block, _find_last_by_sort, _find_last_by_search))
    return copy_column(logit.to(get_adjusted_dtype(request)), request), copy_column(token, request)


def apply_filters(request: Request, dtype: torch.dtype, as_probs: bool) -> Tensor:
    def write_block(block: RowBlock, out: Tensor) -> Sequence[Tensor]:
        def write_by_sort(block: RowBlock) -> Sequence[Tensor]:
            candidates = select_candidates(block, FILTER_MARGIN)
            probs = candidates.unnormalized_probs
            values = probs.div_(sum_rows(probs)) if as_probs else candidates.mask_logits()
            scatter_columns(out.fill_(0.0 if as_probs else -math.inf), candidates.ids, values)
            return ()

        def write_by_search(block: RowBlock) -> Sequence[Tensor]:
            is_direct = block.row_indices is None and dtype is block.row_max.dtype
            for index, tile in block.iterate_tiles(search_cutoff(block), as_probs, out if is_direct else None):
                if as_probs:
                    tile.mul_(sum_rows(reduce_chunks(tile, torch.sum)).reciprocal_().to(tile.dtype))
                if not is_direct:
                    out[index] = tile.to(dtype)
            return ()

        dispatch_rows(block, write_by_sort, write_by_search)
        return [block.row_max]  # `map_blocks` sets it to NaN in invalid rows

    logits = request.logits
    out = logits.new_empty(logits.shape, dtype=dtype)
    out_rows = out.view(-1, logits.shape[-1])
    [row_max] = map_blocks(request, write_block, out_rows)
    if not request.raise_on_invalid:
        out_rows[row_max.isnan().nonzero()[:, 0]] = math.nan
    return out


def _find_last_by_sort(block: RowBlock) -> Cutoff:
    return select_candidates(block, FILTER_MARGIN).find_cutoff()


def _find_last_by_search(block: RowBlock) -> Cutoff:
    """A cutoff from min-p, or from no filter, is only a bound, so the last token within it must be found."""
    cutoff, vocab_size = search_cutoff(block), block.logits.shape[1]
    if cutoff is not None and cutoff.token.max().item() < vocab_size:
        return cutoff
    last_ids = []
    for _, tile in block.iterate_tiles(cutoff, as_probs=False):
        min_logit = tile.nan_to_num(posinf=math.inf, neginf=math.inf).amin(1, True)
        last_ids.append(vocab_size - 1 - select_topk(tile.eq_(min_logit).flip(1), 1, True)[1])
    tokens = torch.cat(last_ids)
    # `min_logit` may be a zero of the other sign, so the logit is read from the token.
    return Cutoff(gather_values(block.logits, tokens, block.row_indices).to(block.row_max.dtype), tokens)
