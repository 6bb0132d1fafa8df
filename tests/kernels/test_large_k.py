"""A large k on long rows: the whole GPU collects the candidates above a pivot, and retries if the pivot misses."""

import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.backends import patch_launch_code
from ..support.checks import INF, NAN, assert_kept, list_finite_ids
from ..support.rows import make_flat_logits

pytestmark = pytest.mark.slow

VOCAB_SIZE, K = 8_800, 200  # two segments
COLLECTION = "find_pivot", "collect_candidates"
LAYOUTS = pytest.mark.parametrize(
    ("dtype", "vocab_size"), [(torch.bfloat16, VOCAB_SIZE), (torch.float32, 16_501)], ids=str
)


def make_rows(vocab_size=VOCAB_SIZE):
    """Sorted, constant, clustered, with fewer than K finite logits, and with NaNs of both signs."""
    noise, ids = make_flat_logits(1, vocab_size)[0], torch.arange(vocab_size)
    clustered = noise + 8 * ((ids > 8_000) & (ids < 8_300))
    with_nans = noise.index_put((torch.tensor([5, 8_500]),), torch.tensor([-NAN, NAN]))
    return torch.stack([noise.sort().values, noise * 0, clustered, noise.where(ids % 99 == 0, -INF), with_nans])


def sort_indices(values, k, largest=True):
    return values.cpu().sort(stable=True, descending=largest).indices[:, :k]


def assert_topk(result, values, largest=True):
    assert torch.equal(result.indices.cpu(), sort_indices(values, result.indices.shape[1], largest))
    torch.testing.assert_close(result.values, values.gather(1, result.indices), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def large_batch_route(launches, monkeypatch):
    patch_launch_code(monkeypatch, "_MAX_RANKED_PAIRS", 0)


@pytest.mark.parametrize("largest", [True, False])
def test_a_small_batch_is_ranked_pairwise(kernel_device, assert_kernels, largest):
    values = make_rows()[0 if largest else 3 :].to(kernel_device, torch.bfloat16)
    with assert_kernels(*COLLECTION, "rank_candidates"):
        assert_topk(fs.topk(values, K, largest=largest), values, largest)


@LAYOUTS
@pytest.mark.parametrize("largest", [True, False])
def test_a_large_batch_is_selected_by_row(kernel_device, assert_kernels, large_batch_route, dtype, vocab_size, largest):
    values = make_rows(vocab_size).to(kernel_device, dtype)
    with assert_kernels(*COLLECTION, "select_candidates"):
        assert_topk(fs.topk(values, K, largest=largest), values, largest)


@pytest.mark.parametrize("k", [97, 2_048])
def test_the_ends_of_the_range_of_k(kernel_device, assert_kernels, large_batch_route, k):
    values = make_rows()[1:3].to(kernel_device, torch.bfloat16)
    with assert_kernels(*COLLECTION, "select_candidates"):
        assert_topk(fs.topk(values, k), values)


def test_unsorted_results_depend_on_neither_the_batch_nor_the_order_of_programs(kernel_device, assert_kernels):
    values = make_rows(16_504)[2:].to(kernel_device, torch.bfloat16)
    with assert_kernels(*COLLECTION, "select_candidates"):
        indices = fs.topk(values, K, sorted=False).indices
    assert torch.equal(indices.sort().values.cpu(), sort_indices(values, K).sort().values)
    for _ in range(3):  # the interpreter shuffles the programs of each launch
        assert torch.equal(fs.topk(values[2:], K, sorted=False).indices, indices[2:])


@LAYOUTS
def test_sample_matches_the_reference(kernel_device, assert_kernels, dtype, vocab_size):
    logits, settings = make_rows(vocab_size).to(kernel_device, dtype), {"top_k": K, "top_p": [0.9, 0.333, 1, 0.5, 1]}
    with assert_kernels(*COLLECTION, "sample_candidates"):
        tokens = fs.sample(logits, seed=3, position=1, on_invalid="mark", **settings)
    assert tokens.tolist() == [*reference.sample_batch(logits[:-1], 3, 1, **settings), -1]


@LAYOUTS
def test_the_filters_match_the_reference(kernel_device, assert_kernels, dtype, vocab_size):
    logits, settings = make_rows(vocab_size).to(kernel_device, dtype), {"top_k": K, "top_p": 0.833, "min_p": 0.02}
    with assert_kernels(*COLLECTION, "filter_candidates", "write_filtered", *COLLECTION, "filter_candidates"):
        probs = fs.probs(logits, on_invalid="mark", **settings)
        last_tokens = fs.threshold(logits, on_invalid="mark", **settings).token.tolist()
    assert probs[-1].isnan().all()
    assert last_tokens[-1] == -1
    for row, row_probs, last_token in zip(logits[:-1], probs.cpu(), last_tokens, strict=False):
        ids, expected = assert_kept(row, list_finite_ids(row_probs.log()), **settings)
        assert last_token == ids[-1]
        torch.testing.assert_close(row_probs[ids], torch.tensor(expected / expected.sum()).float())


@pytest.fixture
def override_pivot_rank(launches, monkeypatch):
    """Takes the rank to use, and returns a function that lists whether each row of the last call was retried."""
    from fastsample._triton.reduction import prepare_collection
    from fastsample.kernels.common.rows import RETRY_COUNT_WORD

    contexts = []

    def list_retries():
        _, _, workspace, layout, sections = contexts[-1].batch
        return (workspace.view(layout.row_count, -1)[:, sections.header + RETRY_COUNT_WORD.value] > 0).tolist()

    def set_rank(pivot_rank):
        def collect_with_rank(logits, k, plan, *arguments):
            context, pending = prepare_collection(logits, k, plan._replace(pivot_rank=pivot_rank), *arguments)
            contexts.append(context)
            return context, pending

        patch_launch_code(monkeypatch, "prepare_collection", collect_with_rank)
        return list_retries

    return set_rank


def test_rows_whose_pivot_misses_are_retried_beside_the_others(kernel_device, large_batch_route, override_pivot_rank):
    logits = make_flat_logits(5, VOCAB_SIZE).to(kernel_device, torch.bfloat16)
    list_retries = override_pivot_rank(K // 3 + 4)  # the sample has one token in 3, so some pivots miss
    assert_topk(fs.topk(logits, K), logits)
    assert set(list_retries()) == {False, True}
    assert fs.sample(logits, top_k=K, seed=3, position=1).tolist() == reference.sample_batch(logits, 3, 1, top_k=K)


@pytest.mark.parametrize(
    ("pivot_rank", "row_index"), [(1, 2), (2_000, 2), (1, 1)], ids=["too few", "too many", "too few ties"]
)
def test_bisection_finds_a_pivot_if_every_sample_misses(kernel_device, override_pivot_rank, pivot_rank, row_index):
    values = make_rows()[row_index, None].to(kernel_device, torch.bfloat16)
    list_retries = override_pivot_rank(pivot_rank)
    assert_topk(fs.topk(values, K), values)
    assert list_retries() == [True]


@pytest.fixture
def split_route(launches, monkeypatch):
    patch_launch_code(monkeypatch, "MIN_SPLIT_WIDTH", VOCAB_SIZE)
    patch_launch_code(monkeypatch, "plan_collection", lambda *_: None)


@pytest.mark.parametrize(("largest", "is_sorted"), [(True, True), (False, True), (True, False)])
def test_a_few_long_rows_are_searched_in_parts(kernel_device, assert_kernels, split_route, largest, is_sorted):
    values = make_rows()[[0, 1, 4]].to(kernel_device, torch.bfloat16)  # 6 parts of 1,320, and 880 values after them
    with assert_kernels(*["reduce_chunks", "list_topk"] * 2):
        result = fs.topk(values, K, largest=largest, sorted=is_sorted)
    if is_sorted:
        assert_topk(result, values, largest)
    else:
        assert torch.equal(result.indices.cpu(), sort_indices(values, K).sort().values)


def test_rows_whose_parts_would_be_copied_are_searched_whole(kernel_device, assert_kernels, split_route):
    values = make_flat_logits(6, VOCAB_SIZE).to(kernel_device).view(2, 3, -1)[:, :-1]
    with assert_kernels("reduce_chunks", "list_topk"):
        indices = fs.topk(values, K).indices
    assert torch.equal(indices.flatten(0, 1).cpu(), sort_indices(values.flatten(0, 1), K))
