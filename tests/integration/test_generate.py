"""`generate` and `stream` against a plain loop over the single call, on a toy model."""

import math
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastsample as fs
from fastsample._generation import history, stop_check

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 40
TABLE = 2 * torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def make_tensor(values):
    return torch.tensor(values, device=DEVICE)


PROMPT = make_tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9]])


def compute_logits(tokens):
    assert tokens.view(-1).min() >= 0
    return TABLE[tokens[:, -1]] + TABLE[tokens[:, -2]].roll(1, 1)


def compute_successor_logits(tokens):
    """Always follows token t with t + 1."""
    return torch.nn.functional.one_hot((tokens[:, -1] + 1) % VOCAB_SIZE, VOCAB_SIZE).float().log()


def run_plain_loop(steps, get_settings):
    tokens = PROMPT
    for index in range(steps):
        sampled = fs.sample(compute_logits(tokens), position=index, **get_settings(index, tokens))
        tokens = torch.cat([tokens, sampled[:, None]], 1)
    return tokens


@pytest.fixture(params=[0, 1], ids=["as_on_cpu", "as_on_cuda"])
def lookahead(request, monkeypatch):
    monkeypatch.setattr(stop_check, "get_max_lookahead", lambda device: request.param)
    return request.param


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 1},
        {"seed": make_tensor(1), "top_p": 0.8},
        {"seed": [1, 2**64 - 1, 3], "temperature": [0, 0.7, 1.5], "top_k": [0, 3, 9], "min_p": 0.02},
        {"seed": 2, "bias": torch.linspace(-3, 3, VOCAB_SIZE), "bitmask": make_tensor([[0x0F0F0F0F, 5]]).int()},
        {"seed": 2, "bias": (make_tensor([[3], [4], [-1]]), make_tensor([[4.0], [-math.inf], [0]]))},
    ],
)
@pytest.mark.parametrize("on_invalid", ["raise", "mark"])
def test_is_sample_in_a_loop(settings, on_invalid):
    tokens = fs.generate(compute_logits, PROMPT, max_new_tokens=50, on_invalid=on_invalid, **settings)
    assert torch.equal(tokens, run_plain_loop(50, lambda *_: settings))


@pytest.mark.parametrize("mode", ["raw", "tempered", "filtered"])
@pytest.mark.parametrize("eos", [None, [3, 11, 20, 31]])
def test_stream_is_sample_with_logprobs_in_a_loop(lookahead, eos, mode):
    settings = {"seed": [1, 2, 3], "temperature": 1.5, "top_k": 20, "bias": torch.linspace(0, 1, VOCAB_SIZE)}
    options = {"max_new_tokens": 30, "eos_token_id": eos, "pad_token_id": -100, **settings}
    steps = list(fs.stream(compute_logits, PROMPT, top_n=2, mode=mode, **options))
    tokens, is_finished = PROMPT, make_tensor([False] * 3)
    for index, scored in enumerate(steps):
        expected = fs.sample_with_logprobs(compute_logits(tokens), position=index, top_n=2, mode=mode, **settings)
        for actual, expected_part, padding in zip(scored, expected, [-100, 0, -1, -math.inf], strict=True):
            assert torch.equal(actual[~is_finished], expected_part[~is_finished])
            assert (actual[is_finished] == padding).all()
        tokens = torch.cat([tokens, expected.tokens[:, None]], 1)
        is_finished |= torch.isin(expected.tokens, make_tensor(eos or [-1]))

    new = fs.generate(compute_logits, PROMPT, **options)[:, 3:]
    assert torch.equal(torch.stack([scored.tokens for scored in steps], 1)[:, : new.shape[1]], new)
    assert len(steps) == new.shape[1]
    assert (new == -100).any() == bool(eos)


@pytest.mark.parametrize("eos", [None, 39])
def test_stream_is_lazy_and_does_not_alias_its_results(eos):
    calls = []

    def run_model(tokens):
        calls.append(torch.is_grad_enabled())
        return compute_successor_logits(tokens)

    steps = fs.stream(run_model, PROMPT, max_new_tokens=10**12, eos_token_id=eos)
    assert calls == []
    for index, scored in enumerate(steps):
        assert torch.is_grad_enabled()
        assert scored.tokens.tolist() == [4 + index, 7 + index, 10 + index]
        scored.tokens.fill_(39)
        if index == 2:
            break
    assert calls == [False] * 3


def test_the_loop_releases_the_logits():
    outputs = []

    def run_model(tokens):
        assert all(output() is None for output in outputs)
        logits = compute_logits(tokens)
        outputs.append(weakref.ref(logits))
        return logits

    assert len(list(fs.stream(run_model, PROMPT, max_new_tokens=3, on_invalid="mark", top_k=[1, 2, 3]))) == 3


def test_both_backends_run_the_loop(device):
    table, prompt = TABLE.to(device), PROMPT[:2].to(device)
    options = {"max_new_tokens": 3, "min_new_tokens": 2, "eos_token_id": 0, "bias": fs.no_repeat_ngram(1)}
    options |= {"penalties": fs.Penalties(prompt[:, :0], frequency=0.5), "temperature": 0}
    expected = prompt
    for index in range(3):
        logits = table[expected[:, -1]].scatter(1, expected, -math.inf)
        logits[:, 0] -= math.inf if index < 2 else 0
        expected = torch.cat([expected, logits.argmax(1, keepdim=True)], 1)
    assert torch.equal(fs.generate(lambda tokens: table[tokens[:, -1]], prompt, **options), expected)
    steps = fs.stream(lambda tokens: table[tokens[:, -1]], prompt, **options)
    assert [scored.tokens.tolist() for scored in steps] == expected[:, 3:].T.tolist()


@pytest.mark.parametrize("mask", [None, fs.bitmask(32, banned=[[8]]), lambda tokens: fs.bitmask(64, banned=[[8]])])
def test_min_new_tokens_bans_every_eos(mask):
    logits = torch.zeros(VOCAB_SIZE, device=DEVICE).index_copy(
        0, make_tensor([5, 6, 8, 9]), make_tensor([4.0, 3, 2, 1])
    )
    options = {"max_new_tokens": 9, "min_new_tokens": 3, "eos_token_id": [6, 5], "temperature": 0, "bitmask": mask}
    tokens = fs.generate(lambda tokens: logits.expand(len(tokens), -1), PROMPT, **options)
    assert tokens[:, 3:].tolist() == [[8 if mask is None else 9] * 3 + [5]] * 3


def test_functions_get_contiguous_tokens_that_never_change():
    seen = []

    def record_tokens(tokens):
        seen.append((tokens.view(-1), tokens.flatten().tolist()))

    for prompt in (PROMPT.T, PROMPT[:, ::2], PROMPT[:1].expand(3, -1)):
        fs.generate(compute_logits, prompt, max_new_tokens=4, bias=record_tokens, bitmask=record_tokens)
        fs.beam_search(
            compute_logits,
            prompt,
            max_new_tokens=4,
            beam_width=2,
            eos_token_id=0,
            bias=record_tokens,
            reorder=record_tokens,
        )
    assert len(seen) == 3 * (8 + 7)
    assert all(tokens.tolist() == original for tokens, original in seen)


@pytest.mark.parametrize("seed", [[5], make_tensor([5]), make_tensor(5)])
@pytest.mark.parametrize("start", [2, [2, 2, 2]])
def test_one_seed_never_gives_equal_rows(seed, start):
    options = {"prompt": PROMPT[:1].expand(3, -1), "max_new_tokens": 12, "num_return_sequences": 2, "temperature": 3}
    tokens = fs.generate(compute_logits, seed=seed, start_position=start, **options)
    assert torch.equal(tokens, fs.generate(compute_logits, seed=5, start_position=2, **options))
    assert len(tokens.unique(dim=0)) == 6


@pytest.mark.parametrize("schedule", [fs.reverse_temperature(0.3, 1.2), lambda index: [index % 2, 1.0, 0.1 * index]])
def test_schedule_sets_each_steps_temperature(schedule):
    expected = run_plain_loop(20, lambda index, _: {"seed": 5, "temperature": schedule(index)})
    assert torch.equal(fs.generate(compute_logits, PROMPT, max_new_tokens=20, temperature=schedule, seed=5), expected)


def test_reverse_temperature():
    assert [fs.reverse_temperature(0.5, 2)(index) for index in range(4)] == [0.5, 1, 2, 4]
    assert fs.reverse_temperature()(2) == pytest.approx(1.21)
    for initial, alpha in [(0, 1), (1, -1), (math.nan, 1), (1, math.inf)]:
        with pytest.raises(ValueError, match="finite and above 0"):
            fs.reverse_temperature(initial, alpha)
    with pytest.raises(TypeError, match="alpha"):
        fs.reverse_temperature(1, "2")


@pytest.mark.parametrize(("initial", "index"), [(1, 4), (1e300, 1)])
def test_overflowing_schedule_names_the_step(initial, index):
    with pytest.raises(ValueError, match=f"overflows at step {index}"):
        fs.generate(compute_logits, PROMPT, max_new_tokens=9, temperature=fs.reverse_temperature(initial, 1e100))


@pytest.mark.parametrize(("pad", "fill"), [(None, 7), (0, 0), (-100, -100)])
def test_each_row_finishes_at_its_first_eos(lookahead, pad, fill):
    calls = []
    tokens = fs.generate(
        lambda tokens: calls.append(0) or compute_successor_logits(tokens),
        make_tensor([[7, 3], [0, 6], [0, 18]]),
        max_new_tokens=10**12,
        eos_token_id=[7, 20],
        pad_token_id=pad,
    )
    assert tokens.tolist() == [[7, 3, 4, 5, 6, 7], [0, 6, 7, fill, fill, fill], [0, 18, 19, 20, fill, fill]]
    assert len(calls) == 4 + lookahead


def test_a_later_turn_continues_the_stream():
    whole = fs.generate(compute_logits, PROMPT, max_new_tokens=12, seed=[1, 2, 3])
    for start in (5, [5, 5, 5]):
        assert torch.equal(
            fs.generate(compute_logits, whole[:, :8], max_new_tokens=7, seed=[1, 2, 3], start_position=start), whole
        )


def test_generator_repeats_and_advances():
    generator = torch.Generator(DEVICE).manual_seed(0)
    first, second = (fs.generate(compute_logits, PROMPT, max_new_tokens=12, generator=generator) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(
        first, fs.generate(compute_logits, PROMPT, max_new_tokens=12, generator=generator.manual_seed(0))
    )


def test_copies_differ_and_do_not_depend_on_the_batch():
    seeds, temperatures, repetitions = [7, 7, -1], [1.0, 2.0, 3.0], [1.0, 1.5, 2.0]
    common = {"max_new_tokens": 15, "num_return_sequences": 3, "bias": torch.linspace(0, 1, VOCAB_SIZE)}
    penalties = fs.Penalties(PROMPT[:, :1], PROMPT, repetitions)
    together = fs.generate(compute_logits, PROMPT, seed=seeds, temperature=temperatures, penalties=penalties, **common)
    assert len(together.unique(dim=0)) == 9
    for row, prompt in enumerate(PROMPT.split(1)):
        penalties = fs.Penalties(prompt[:, :1], prompt, repetitions[row])
        alone = fs.generate(
            compute_logits, prompt, seed=seeds[row], temperature=temperatures[row], penalties=penalties, **common
        )
        assert torch.equal(together[3 * row : 3 * row + 3], alone)


@pytest.mark.parametrize(
    "earlier", [PROMPT[:, :0], make_tensor([[5, 5, -1], [-1, -1, -1], [9, 1, 2]]), make_tensor([[3, 4]])]
)
def test_new_tokens_are_added_to_the_penalty_history(earlier):
    penalties = fs.Penalties(earlier, PROMPT, repetition=[1.0, 1.3, 2.0], presence=0.5, frequency=0.7)
    before = earlier.clone(), PROMPT.clone()

    def get_settings(index, tokens):
        generated = torch.cat([earlier.expand(3, -1), tokens[:, 3:]], 1)
        return {"seed": 3, "penalties": penalties._replace(generated=generated)}

    assert torch.equal(
        fs.generate(compute_logits, PROMPT, max_new_tokens=45, seed=3, penalties=penalties),
        run_plain_loop(45, get_settings),
    )
    assert torch.equal(earlier, before[0])
    assert torch.equal(PROMPT, before[1])


def test_bitmask_and_bias_may_follow_the_tokens():
    def make_parity_mask(tokens):
        return torch.where(tokens[:, -1:] % 2 == 1, 0x55555555, ~0x55555555).int().expand(-1, 2)

    def ban_previous_token(tokens):
        return tokens[:, -2:-1], torch.full((3, 1), -math.inf)

    tokens = fs.generate(
        compute_logits,
        PROMPT,
        max_new_tokens=60,
        bitmask=make_parity_mask,
        bias=ban_previous_token,
        temperature=3,
        seed=0,
    )
    assert (tokens.diff() % 2 == 1).all()
    assert (tokens[:, 2:] != tokens[:, :-2]).all()


def make_model_with_nan_after(token):
    return lambda tokens: compute_successor_logits(tokens).masked_fill(tokens[:, -1:] == token, math.nan)


def test_finished_rows_may_be_invalid(lookahead):
    def compute_grammar_mask(tokens):
        return torch.where(tokens[:, -1:] == 5, 0, -1).int().expand(-1, 2)

    for run_model, bitmask in [(make_model_with_nan_after(5), None), (compute_successor_logits, compute_grammar_mask)]:
        tokens = fs.generate(
            run_model, make_tensor([[4], [2]]), max_new_tokens=9, eos_token_id=5, pad_token_id=0, bitmask=bitmask
        )
        assert tokens.tolist() == [[4, 5, 0, 0], [2, 3, 4, 5]]


def test_marked_row_holds_minus_one(lookahead):
    tokens = fs.generate(
        make_model_with_nan_after(5), make_tensor([[4], [10]]), max_new_tokens=3, pad_token_id=0, on_invalid="mark"
    )
    assert tokens.tolist() == [[4, 5, -1, -1], [10, 11, 12, 13]]
    assert fs.generate(
        make_model_with_nan_after(5), make_tensor([[4]]), max_new_tokens=20, on_invalid="mark"
    ).tolist() == [[4, 5, -1]]
    steps = list(
        fs.stream(
            make_model_with_nan_after(5), make_tensor([[4], [10]]), max_new_tokens=3, pad_token_id=0, on_invalid="mark"
        )
    )
    assert [scored.tokens.tolist() for scored in steps] == [[5, 11], [-1, 12], [-1, 13]]
    assert [scored.logprobs.isnan().tolist() for scored in steps] == [[False, False], [True, False], [False, False]]


def test_invalid_row_raises_with_its_cause():
    def run_model(tokens):  # on the CPU, where the error is not a device assertion
        return compute_successor_logits(tokens).masked_fill(tokens[:, -1:] % 10 == 5, math.nan)

    with pytest.raises(ValueError, match=r"step 2, .*row 1.*NaN"):
        fs.generate(run_model, torch.tensor([[4], [13]]), max_new_tokens=9, eos_token_id=5)
    with pytest.raises(ValueError, match=r"row 0.*NaN"):
        fs.generate(run_model, torch.tensor([[4], [13]]), max_new_tokens=9)


@pytest.mark.parametrize("eos", [None, 3])
def test_no_steps_or_no_rows(eos):
    assert torch.equal(fs.generate(compute_logits, PROMPT.int(), max_new_tokens=0, eos_token_id=eos), PROMPT)
    assert fs.generate(compute_logits, PROMPT[:0], max_new_tokens=5, eos_token_id=eos).shape == (0, 3)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"step": None}, TypeError, "step must be callable"),
        ({"step": lambda tokens: TABLE[tokens]}, ValueError, "last position"),
        ({"step": lambda tokens: (TABLE,)}, TypeError, "result of step"),
        ({"prompt": PROMPT[0]}, ValueError, "prompt"),
        ({"prompt": PROMPT.float()}, TypeError, "prompt"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"eos_token_id": [1.5]}, TypeError, "eos_token_id"),
        ({"eos_token_id": [1, VOCAB_SIZE]}, ValueError, "eos_token_id must be below the 40"),
        ({"min_new_tokens": -1}, ValueError, "min_new_tokens"),
        ({"step": lambda tokens: compute_logits(tokens)[:1]}, ValueError, "last position"),
        ({"step": lambda tokens: compute_logits(tokens)[:, tokens.shape[1] :]}, ValueError, "first logits' size"),
        ({"top_k": lambda index: 3}, TypeError, "top_k"),
        ({"num_return_sequences": 2, "top_k": [1] * 6}, ValueError, "top_k"),
        (
            {"num_return_sequences": 2, "bitmask": lambda _: fs.bitmask(VOCAB_SIZE, banned=[[1]] * 3)},
            ValueError,
            "bitmask",
        ),
        ({"pad_token_id": "0"}, TypeError, "pad_token_id"),
        ({"num_return_sequences": 0}, ValueError, "num_return_sequences"),
        ({"start_position": 3}, ValueError, "start_position needs a seed"),
        ({"stream_index": 0}, ValueError, "stream_index needs a seed"),
        ({"seed": 1, "stream_index": -1}, ValueError, "stream_index"),
        ({"seed": 1, "position": 3}, TypeError, "position"),
        ({"seed": 1, "generator": torch.Generator(DEVICE)}, ValueError, "not both"),
        ({"seed": [1, 2]}, ValueError, "seed"),
        ({"top_p": 2}, ValueError, "top_p"),
        ({"on_invalid": "ignore", "eos_token_id": 1}, ValueError, "on_invalid"),
        ({"temperature": lambda index: 1 - index}, ValueError, "temperature"),
    ],
)
@pytest.mark.parametrize("loop", [fs.generate, fs.stream])
def test_bad_input(loop, overrides, error, message):
    with pytest.raises(error, match=message):
        list(loop(**{"step": compute_logits, "prompt": PROMPT, "max_new_tokens": 4} | overrides))


def test_stream_checks_its_extra_arguments():
    for name, value in [("mode", "drawn"), ("top_n", -1), ("max_new_tokens", -1)]:
        with pytest.raises(ValueError, match=name):
            fs.stream(compute_logits, PROMPT, **{"max_new_tokens": 1, name: value})
    with pytest.raises(ValueError, match="top_n"):
        next(fs.stream(compute_logits, PROMPT, max_new_tokens=1, top_n=VOCAB_SIZE + 1))


def test_stream_index_selects_the_streams_of_an_int_seed():
    options = {"max_new_tokens": 8, "num_return_sequences": 2, "seed": 4, "temperature": 3}
    together = fs.generate(compute_logits, PROMPT, **options)
    assert torch.equal(fs.generate(compute_logits, PROMPT[2:], stream_index=2, **options), together[4:])
    assert torch.equal(fs.generate(compute_logits, PROMPT, stream_index=[0, 1, 2], **options), together)
    steps = fs.stream(compute_logits, PROMPT[1:2], stream_index=1, **options)
    assert [scored.tokens.tolist() for scored in steps] == together[2:4, 3:].T.tolist()


def test_constant_settings_are_read_once():
    def make_settings():
        return {
            "temperature": make_tensor([1.0, 2.0, 3.0]),
            "top_k": make_tensor([9, 20, 30]),
            "seed": make_tensor([1, 2, 3]),
            "start_position": make_tensor([4, 5, 6]),
            "bitmask": fs.bitmask(VOCAB_SIZE, banned=PROMPT),
            "bias": torch.linspace(0, 3, VOCAB_SIZE, device=DEVICE).expand(3, -1),
            "penalties": fs.Penalties(PROMPT.clone(), PROMPT + 9, make_tensor([2.0] * 3), 1.0, make_tensor(1.0)),
        }

    settings, tokens = make_settings(), []
    for scored in fs.stream(compute_logits, PROMPT, max_new_tokens=12, **settings):
        tokens.append(scored.tokens)
        for value in tree_leaves(settings):
            if isinstance(value, torch.Tensor):
                (value[0] if value.ndim == 2 else value).zero_()
    expected = fs.generate(compute_logits, PROMPT, max_new_tokens=12, **make_settings())
    assert torch.equal(torch.stack(tokens, 1), expected[:, 3:])


def make_eos_grammar(kind, length):
    """The options of a grammar that allows only token 0 in the first row, once that has `length` tokens."""

    def list_banned(tokens):
        is_banned = torch.zeros(len(tokens), VOCAB_SIZE, dtype=torch.bool, device=DEVICE)
        is_banned[0, 1:] = tokens.shape[1] == length
        return is_banned

    def make_sparse_bias(tokens):
        ids = torch.arange(VOCAB_SIZE, device=DEVICE).where(list_banned(tokens), -1)[:, 1:]
        return ids, torch.full(ids.shape, -math.inf, device=DEVICE)

    def make_bitmask(tokens):  # sets the spare bits of the last word, as xgrammar does
        return ~fs.bitmask(VOCAB_SIZE, allowed=list_banned(tokens))

    return {
        "bitmask": {"bitmask": make_bitmask},
        "dense": {"bias": lambda tokens: torch.where(list_banned(tokens), -math.inf, 0.0)},
        "sparse": {"bias": make_sparse_bias},
    }[kind]


@pytest.mark.parametrize("kind", ["bitmask", "dense", "sparse"])
def test_a_finished_grammar_overrides_min_new_tokens(kind):
    def rank_eos_first(tokens):
        return -torch.arange(float(VOCAB_SIZE), device=DEVICE).expand(len(tokens), -1)

    options = {"max_new_tokens": 9, "min_new_tokens": 3, "eos_token_id": 0, "pad_token_id": -1}
    options |= make_eos_grammar(kind, length=4)
    expected = [[1, 0, -1, -1], [1, 1, 1, 0]]
    assert fs.generate(rank_eos_first, PROMPT[:2], temperature=0, **options)[:, 3:].tolist() == expected
    beams = fs.beam_search(rank_eos_first, PROMPT[:2], beam_width=1, early_stopping=True, **options)
    assert beams.sequences[:, 0, 3:].tolist() == expected


@pytest.mark.parametrize("loop", [fs.generate, fs.stream, fs.beam_search])
def test_callbacks_never_see_a_step_after_the_last(lookahead, loop):
    lengths, options = [], {"beam_width": 1} if loop is fs.beam_search else {}
    options |= {"max_new_tokens": 9, "eos_token_id": 6, "bitmask": lambda tokens: lengths.append(tokens.shape[1])}
    list(loop(compute_successor_logits, PROMPT[:1], **options))
    assert lengths == [3, 4, 5]


def test_penalties_do_not_recount_the_history(monkeypatch):
    monkeypatch.setattr(history, "extend_generated", None)
    penalties = fs.Penalties(PROMPT[:, :0], PROMPT, repetition=2.0, presence=99.0)
    tokens = fs.generate(compute_logits, PROMPT, max_new_tokens=VOCAB_SIZE, penalties=penalties, temperature=0)
    assert tokens[:, 3:].sort().values.tolist() == [list(range(VOCAB_SIZE))] * 3


def test_counts_stay_exact_past_the_limit_of_the_state(device, launches_are_slow):
    count = 2**18 - 3
    logits = torch.tensor([[0.0, count + 4.5, -1e9]], device=device)
    penalties = fs.Penalties(torch.ones(1, count, dtype=torch.int64, device=device), frequency=1.0)
    step_count = 2 if launches_are_slow else 7  # past the limit, each step counts the whole history
    prompt = torch.zeros(1, 1, dtype=torch.int64, device=device)
    tokens = fs.generate(lambda tokens: logits, prompt, max_new_tokens=step_count, temperature=0, penalties=penalties)
    assert tokens[0, 1:].tolist() == [1, 1, 1, 1, 1, 0, 1][:step_count]
