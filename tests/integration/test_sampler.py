"""`Sampler` against `fs.sample`, with the bookkeeping of each request done in plain Python."""

import copy
import dataclasses
import math
import random

import pytest
import torch

import fastsample as fs

from ..support.checks import assert_distribution

INF = math.inf
VOCAB_SIZE = 300  # five chunks, the last of them and the last mask word incomplete
LIKELY_IDS = [0, 1, 63, 64, 130, 299]  # these get high logits, so that they repeat and complete bad words
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclasses.dataclass
class ReferenceRequest:
    params: fs.SamplingParams
    prompt: list
    stream_index: int = 0
    output: list = dataclasses.field(default_factory=list)
    is_finished: bool = False

    def add_to(self, sampler):
        return sampler.add_request(self.params, self.prompt, self.output, stream_index=self.stream_index)

    def list_allowed_ids(self, grammar_ids, draft=()):
        params, output = self.params, [*self.output, *draft]
        allowed = set(grammar_ids) & set(params.allowed_token_ids or range(VOCAB_SIZE))
        if len(output) < params.min_tokens:
            allowed = (allowed - set(params.stop_token_ids)) or allowed
        context = self.prompt + output
        for *prefix, last in params.bad_words_ids or ():
            if not prefix or context[-len(prefix) :] == prefix:
                allowed.discard(last)
        return sorted(allowed)

    def make_settings(self):
        """The keywords of `fs.sample` for one row, except the bitmask."""
        params, biases = self.params, self.params.logit_bias or {}
        prompt = [token for token in self.prompt if 0 <= token < VOCAB_SIZE]
        strengths = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        return {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p")} | {
            "seed": [params.seed],
            "position": len(self.output),
            "stream_index": self.stream_index,
            "bias": (torch.tensor([[-1, *biases]]), torch.tensor([[0.0, *biases.values()]])),
            "penalties": fs.Penalties(torch.tensor([[-1, *self.output]]), torch.tensor([[-1, *prompt]]), *strengths),
            "on_invalid": "mark",
        }

    def record_token(self, token):
        self.output += [token] * (token >= 0)
        self.is_finished = token in (-1, *self.params.stop_token_ids) or len(self.output) == self.params.max_tokens


def make_random_request(rng):
    def choose_ids(count):
        return [rng.choice(LIKELY_IDS) if rng.random() < 0.8 else rng.randrange(VOCAB_SIZE) for _ in range(count)]

    options = {
        "temperature": rng.choice([0, 0.7, 2.0]),
        "top_k": rng.choice([-1, 1, 5, 200, 10**6]),
        "top_p": rng.choice([0.5, 0.95]),
        "min_p": 0.05,
        "repetition_penalty": rng.choice([0.8, 1.5]),
        "presence_penalty": rng.choice([-1.0, 2.0]),
        "frequency_penalty": 0.7,
        "logit_bias": {token: rng.choice([-2.0, 3.0, -INF]) for token in choose_ids(3)},
        "allowed_token_ids": choose_ids(rng.choice([2, 40])),
        "bad_words_ids": [choose_ids(rng.choice([1, 2, 2, 2, 2, 3])) for _ in range(8)],
        "stop_token_ids": choose_ids(2),
        "min_tokens": rng.randrange(5),
        "max_tokens": rng.randrange(4, 12),
    }
    params = fs.SamplingParams(
        seed=rng.getrandbits(64), **{name: value for name, value in options.items() if rng.random() < 0.5}
    )
    prompt = choose_ids(rng.randrange(4)) + rng.choice([[], [], [VOCAB_SIZE + 1], [-200]])
    return ReferenceRequest(params, prompt, rng.choice([0, 0, 3]))


def make_logits(*leading_shape):
    logits = torch.randn(*leading_shape, VOCAB_SIZE)
    logits[..., LIKELY_IDS] += 5
    return logits


def choose_grammar_ids(rng):
    return rng.sample(LIKELY_IDS, rng.choice([1, 4, 5])) + rng.sample(range(VOCAB_SIZE), rng.choice([0, 100]))


def update_requests(rng, sampler, requests, preempted):
    """Remove some requests, and fill most free slots with new or preempted ones."""
    for slot, request in list(requests.items()):
        if rng.random() < (0.7 if request.is_finished else 0.15):
            sampler.remove_request(slot)
            del requests[slot]
            preempted += [] if request.is_finished else [request]
    while len(requests) < sampler.max_requests and (not requests or rng.random() < 0.8):
        request = preempted.pop(0) if preempted and rng.random() < 0.6 else make_random_request(rng)
        slot = request.add_to(sampler)
        assert slot not in requests
        requests[slot] = request


def choose_slots(rng, sampler, requests):
    """Most slots in any order, with some padding, repeats and slots out of range. Also returns each row's request."""
    slots = [slot for slot in range(sampler.max_requests) if rng.random() < 0.9]
    slots += rng.choice([[], [-1], [-1, -1], [rng.randrange(sampler.max_requests)], [sampler.max_requests, -2]])
    rng.shuffle(slots := slots or [-1])
    live = {slot: request for slot, request in requests.items() if not request.is_finished and slots.count(slot) == 1}
    return slots, [live.get(slot) for slot in slots]


@pytest.fixture
def reference_backend(monkeypatch):
    """Calls a function on the torch backend, which is far faster than interpreted kernels."""

    def call_on_torch(function, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setenv("FASTSAMPLE_BACKEND", "torch")
            return function(*args, **kwargs)

    return call_on_torch


def assert_row_matches(output, row, request, logits, grammar_ids, top_n, mode):
    """Compare one row of `output` with the stateless calls, and advance `request`."""
    if request is None:
        assert (int(output.tokens[row]), bool(output.finished[row])) == (-1, True)
        if top_n is not None:
            assert torch.cat([output.logprobs[row, None], output.top_logprobs[row]]).isnan().all()
            assert (torch.cat([output.ranks[row, None], output.top_tokens[row]]) == -1).all()
        return
    logits, settings = logits[row, None], request.make_settings()
    settings["bitmask"] = fs.bitmask(VOCAB_SIZE, allowed=[request.list_allowed_ids(grammar_ids)])
    expected = fs.sample_with_logprobs(logits, top_n=top_n or 0, mode=mode, **settings)
    token = int(expected.tokens)
    request.record_token(token)
    assert (int(output.tokens[row]), bool(output.finished[row])) == (token, request.is_finished)
    if top_n is None:
        assert output[2:] == (None,) * 4
        return
    actual = output.logprobs[row, None], output.top_tokens[row, None], output.top_logprobs[row, None]
    torch.testing.assert_close([part.cpu() for part in actual], list(expected[1:]), atol=1e-4, rtol=0, equal_nan=True)
    if mode != "raw":
        logits = fs.filter_logits(
            logits, **{name: settings[name] for name in ("bitmask", "bias", "penalties", "on_invalid")}
        )
    order = logits[0].argsort(descending=True, stable=True).tolist()
    assert output.ranks[row] == (order.index(token) + 1 if token >= 0 else -1)


def check_sampling_step(rng, sampler, requests, dtype, reference_backend):
    slots, row_requests = choose_slots(rng, sampler, requests)
    logits = make_logits(len(slots)).to(dtype)
    for row, request in enumerate(row_requests):
        if request is None or rng.random() < 0.03:
            logits[row] = math.nan
    has_bitmask, top_n = rng.random() < 0.4, rng.choice([None, None, 0, 3])
    grammars = [choose_grammar_ids(rng) if has_bitmask else range(VOCAB_SIZE) for _ in slots]
    bitmask = fs.bitmask(VOCAB_SIZE, allowed=grammars).to(sampler.device) if has_bitmask else None
    mode, device_logits = rng.choice(["raw", "tempered", "filtered"]), logits.to(sampler.device, copy=True)
    output = sampler.sample_tokens(
        device_logits, torch.tensor(slots, device=sampler.device), bitmask=bitmask, top_n=top_n, mode=mode
    )
    torch.testing.assert_close(device_logits.cpu(), logits, atol=0, rtol=0, equal_nan=True)
    for row, request in enumerate(row_requests):
        reference_backend(assert_row_matches, output, row, request, logits, grammars[row], top_n, mode)


def verify_reference(request, target_logits, draft, draft_logits, grammars):
    """`fs.verify_draft` for one request. Positions after the request's end are made harmless, and then cut off."""
    if request is None:
        return []
    draft, probe = draft[: (*draft, -1).index(-1)], dataclasses.replace(request, output=list(request.output))
    allowed = [request.list_allowed_ids(grammar, draft[:index]) for index, grammar in enumerate(grammars)]
    for index, token in enumerate(draft):
        probe.record_token(token)
        if probe.is_finished:
            draft, allowed[index + 1 :] = draft[: index + 1], [range(VOCAB_SIZE)] * (len(allowed) - index - 1)
            break
    padded = torch.tensor([draft + [-1] * (len(grammars) - 1 - len(draft))])
    bitmask = fs.bitmask(VOCAB_SIZE, allowed=[allowed])
    tokens, accepted = fs.verify_draft(target_logits, padded, draft_logits, bitmask=bitmask, **request.make_settings())
    start = len(request.output)
    for token in tokens[0, : max(int(accepted), 0) + 1].tolist():
        if not request.is_finished:
            request.record_token(token)
    return request.output[start:]


def check_draft_step(rng, sampler, requests, dtype, reference_backend):
    slots, row_requests = choose_slots(rng, sampler, requests)
    draft_length, device = 3, sampler.device
    target_logits = make_logits(len(slots), draft_length + 1).to(dtype)
    draft_logits = (target_logits[:, :-1] + 0.3 * torch.randn(VOCAB_SIZE)).to(dtype) if rng.random() < 0.5 else None
    has_bitmask = rng.random() < 0.3
    grammars = [
        [choose_grammar_ids(rng) if has_bitmask else range(VOCAB_SIZE) for _ in range(draft_length + 1)] for _ in slots
    ]

    def make_draft(row, request):
        """Sampled under the request's settings, so that it is valid and often accepted."""
        probe = dataclasses.replace(request, output=list(request.output))
        for index in range(rng.choice([0, 2, 3, 3, 3])):
            logits = (target_logits if draft_logits is None else draft_logits)[row, index, None]
            bitmask = fs.bitmask(VOCAB_SIZE, allowed=[probe.list_allowed_ids(grammars[row][index])])
            settings = probe.make_settings() | ({"seed": [1]} if rng.random() < 0.2 else {})
            probe.record_token(token := int(fs.sample(logits, bitmask=bitmask, **settings)))
            if token < 0:
                break
        return (probe.output[len(request.output) :] + [-1] * draft_length)[:draft_length]

    drafts = [
        reference_backend(make_draft, row, request) if request else [0, VOCAB_SIZE, -5]
        for row, request in enumerate(row_requests)
    ]
    tokens, accepted = sampler.verify_draft(
        target_logits.to(device),
        torch.tensor(slots, device=device),
        torch.tensor(drafts, device=device),
        None if draft_logits is None else draft_logits.to(device),
        bitmask=fs.bitmask(VOCAB_SIZE, allowed=grammars).to(device) if has_bitmask else None,
    )
    for row, request in enumerate(row_requests):
        row_draft_logits = None if draft_logits is None else draft_logits[row, None]
        arguments = request, target_logits[row, None], drafts[row], row_draft_logits, grammars[row]
        expected = reference_backend(verify_reference, *arguments)
        assert tokens[row].tolist() == expected + [-1] * (draft_length + 1 - len(expected))
        assert accepted[row] == len(expected) - 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_requests_that_join_leave_and_resume_match_the_stateless_calls(
    device, launches_are_slow, reference_backend, seed
):
    rng, requests, preempted = random.Random(seed), {}, []
    sampler = fs.Sampler(VOCAB_SIZE, 3 if launches_are_slow else 5, device=device)
    for index in range(6 if launches_are_slow else 50):
        update_requests(rng, sampler, requests, preempted)
        is_draft = index == 2 if launches_are_slow else rng.random() < 0.3
        (check_draft_step if is_draft else check_sampling_step)(rng, sampler, requests, DTYPES[seed], reference_backend)


def sample_sequence(device, row, step_count, prompt=(), output=(), bitmask=None, **params):
    """The tokens of one request, greedy by default, that gets the same logits at every step."""
    logits = torch.tensor([row], dtype=torch.float32, device=device)
    sampler = fs.Sampler(len(row), 1, device=device)
    slot = sampler.add_request(fs.SamplingParams(**{"temperature": 0} | params), prompt, output)
    return [int(sampler.sample_tokens(logits, [slot], bitmask=bitmask).tokens) for _ in range(step_count)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"max_tokens": 2}, [3, 3, -1]),
        ({"max_tokens": 3, "output": [0, 0]}, [3, -1]),
        ({"stop_token_ids": [3]}, [3, -1]),
        ({"stop_token_ids": [3], "min_tokens": 2}, [2, 2, 3, -1]),
        ({"stop_token_ids": [3], "min_tokens": 2, "allowed_token_ids": [3]}, [3, -1]),
        # The spare bits of the mask's last word are not alternatives to the stop token.
        ({"stop_token_ids": [3], "min_tokens": 2, "bitmask": torch.tensor([~0b0111], dtype=torch.int32)}, [3, -1]),
        ({"repetition_penalty": 2.0, "prompt": [3, 4, -200, 10**12]}, [2, 3]),
        ({"presence_penalty": 9.0, "prompt": [3]}, [3, 2, 1]),
        ({"frequency_penalty": 0.3, "output": [3, 3, 3]}, [3, 2, 3]),
        ({"logit_bias": {0: 4.0}, "repetition_penalty": 2.0}, [0, 3]),  # the bias comes before the penalty
        ({"logit_bias": {3: -INF, 0: INF}, "bad_words_ids": [[0]]}, [2]),
        ({"bad_words_ids": [[3, 3], [3, 2, 3]]}, [3, 2, 2, 3]),
        ({"bad_words_ids": [[1, 3]], "prompt": [1]}, [2, 3]),
        ({"bad_words_ids": [[1, 3]], "prompt": [1, 99]}, [3]),
        ({"bad_words_ids": [[3], [0, 3], [2, 2]]}, [2, 1, 2]),
        ({"bad_words_ids": [[3] * 16], "prompt": [3] * 7, "output": [3] * 7}, [3, 2, 3]),
        ({"temperature": 1e-60}, [3]),
    ],
    ids=str,
)
def test_one_request(device, arguments, expected):
    assert sample_sequence(device, [0.0, 1.0, 2.0, 3.0], len(expected), **arguments) == expected


def test_a_count_at_its_limit_finishes_the_request(device):
    limit, options = 2**18 - 1, {"frequency_penalty": 1e-6}
    assert sample_sequence(device, [0.0, 1.0], 3, output=[1] * (limit - 2), **options) == [1, 1, -1]
    assert sample_sequence(device, [0.0, 0.25], 1, output=[1] * (limit - 2), **options) == [0]
    assert sample_sequence(device, [0.0, 1.0], 2, output=[1] * limit) == [1, 1]
    with pytest.raises(ValueError, match="fewer than 262143 times"):
        sample_sequence(device, [0.0, 1.0], 1, output=[1] * limit, **options)


def test_long_rows_with_a_long_history(device, launches_are_slow, reference_backend):
    vocab_size = 9001 if launches_are_slow else 70_001
    history, logits = torch.randint(vocab_size, (1, 3000)), 3 * torch.randn(1, vocab_size)
    history[0, :20] = logits.topk(20).indices
    sampler, strengths = fs.Sampler(vocab_size, 2, device=device), (1.3, 0.5, 0.25)
    names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    params = fs.SamplingParams(seed=5, top_p=0.9, **dict(zip(names, strengths, strict=True)))
    sampler.add_request(fs.SamplingParams())
    slot = sampler.add_request(params, history[0, 10:1000], history[0, ::2].numpy())
    generated = history[:, ::2]
    for _ in range(2 if launches_are_slow else 10):
        penalties = fs.Penalties(generated, history[:, 10:1000], *strengths)
        options = {"top_p": 0.9, "seed": [5], "position": generated.shape[1], "penalties": penalties}
        expected = reference_backend(fs.sample, logits, **options)
        assert sampler.sample_tokens(logits.to(device), [slot]).tokens.tolist() == expected.tolist()
        generated = torch.cat([generated, expected[:, None]], 1)


def test_a_nan_at_a_banned_token_leaves_no_raw_logprobs(device):
    sampler = fs.Sampler(3, 1, device=device)
    slot = sampler.add_request(fs.SamplingParams(temperature=0, bad_words_ids=[[0]]))
    logits = torch.tensor([[math.nan, 1.0, 0.0]], device=device)
    raw = sampler.sample_tokens(logits, [slot], top_n=1)
    assert (raw.tokens.item(), raw.finished.item(), raw.ranks.item(), raw.top_tokens.item()) == (1, False, -1, -1)
    assert raw.logprobs.isnan().all()
    filtered = sampler.sample_tokens(logits, [slot], top_n=2, mode="filtered")
    assert (filtered.top_tokens.tolist(), filtered.top_logprobs.tolist()) == ([[1, -1]], [[0, -INF]])
    assert raw.top_tokens.tolist() == [[-1]], "a later call overwrote an output"


def test_a_deep_copy_has_separate_state(device):
    sampler, logits = fs.Sampler(3, 1, device=device), torch.tensor([[3.0, 2.0, 1.0]], device=device)
    slots = [sampler.add_request(fs.SamplingParams(temperature=0, presence_penalty=10.0))]
    assert sampler.sample_tokens(logits, slots).tokens.item() == 0
    duplicate = copy.deepcopy(sampler)
    assert [owner.sample_tokens(logits, slots).tokens.item() for owner in (duplicate, sampler)] == [1, 1]


def test_ranks_break_ties_by_id(device):
    sampler = fs.Sampler(4, 1, device=device)
    slot = sampler.add_request(fs.SamplingParams(allowed_token_ids=[2]))
    logits = torch.tensor([[1.0, 2.0, 1.0, 1.0]], device=device)
    assert sampler.sample_tokens(logits, [slot], top_n=0).ranks.item() == 3
    assert sampler.sample_tokens(logits, [slot], top_n=4, mode="tempered").ranks.item() == 1


def test_stream_index_selects_a_row_of_an_int_seed(device):
    logits, sampler = torch.zeros(3, VOCAB_SIZE, device=device), fs.Sampler(VOCAB_SIZE, 3, device=device)
    slots = [sampler.add_request(fs.SamplingParams(seed=7), stream_index=index) for index in range(3)]
    tokens = sampler.sample_tokens(logits, slots).tokens
    assert torch.equal(tokens, fs.sample(logits, seed=7, position=0))
    assert len(tokens.unique()) == 3


def test_unseeded_requests_take_a_seed_from_torch_when_added():
    def sample_rows(seed):
        torch.manual_seed(seed)
        sampler = fs.Sampler(4, 400)
        slots = [sampler.add_request(fs.SamplingParams()) for _ in range(400)]
        torch.seed()
        return sampler.sample_tokens(probabilities.log().expand(400, -1), slots).tokens

    probabilities = torch.tensor([0.1, 0.2, 0.3, 0.4])
    tokens = sample_rows(1)
    assert torch.equal(tokens, sample_rows(1))
    assert_distribution(tokens, probabilities)


def test_a_draft_may_continue_past_a_finished_grammar(device):
    sampler = fs.Sampler(3, 2, device=device)
    slots = [sampler.add_request(fs.SamplingParams(**limit)) for limit in ({"stop_token_ids": [1]}, {"max_tokens": 1})]
    logits = torch.tensor([0.0, 0.0, 0.0, *[math.nan] * 6], device=device).view(3, 3).expand(2, -1, -1)
    bitmask = torch.tensor([[[0b010], [0], [0]]], dtype=torch.int32, device=device)
    draft = torch.tensor([[1, 2]] * 2, device=device)
    tokens, accepted = sampler.verify_draft(logits, slots, draft, logits[:, :2], bitmask=bitmask)
    assert (tokens.tolist(), accepted.tolist()) == ([[1, -1, -1]] * 2, [0, 0])
    assert sampler.sample_tokens(logits[:, 0], slots).tokens.tolist() == [-1, -1]


def test_arguments_in_other_forms(device):
    with torch.inference_mode():
        sampler = fs.Sampler(40, 2, device=device)
    slot = sampler.add_request(fs.SamplingParams(temperature=0, presence_penalty=50.0))
    padded = torch.arange(128.0, device=device).view(2, 64)
    forms = [
        (padded[:1, :40], (slot,), None),
        (padded[:, :40], torch.tensor([slot, 9, -1], device=device)[::2], None),
        (padded[:1, :40].double(), torch.tensor([slot], dtype=torch.int32), None),
        (padded[:1, :40].clone().requires_grad_(), torch.tensor([slot]).numpy(), None),
        (padded[:1, :40], torch.tensor([slot], device=device), torch.tensor([-1], dtype=torch.int32)),
    ]
    tokens = [
        sampler.sample_tokens(logits, slots, bitmask=bitmask).tokens[0].item() for logits, slots, bitmask in forms
    ]
    assert tokens == [39, 38, 37, 36, 31]
    empty = sampler.sample_tokens(padded[:0, :40], [], top_n=2)
    assert [tuple(part.shape) for part in empty] == [(0,)] * 4 + [(0, 2)] * 2
    tokens, accepted = sampler.verify_draft(padded[None, :1, :40], [slot], torch.zeros(1, 0, dtype=torch.int64))
    assert (tokens.tolist(), accepted.tolist()) == ([[35]], [0])
    assert sampler.verify_draft(padded[None, :, :40][:0], [], tokens[:0]).tokens.shape == (0, 2)


@pytest.mark.slow
def test_a_compiled_function_may_call_the_sampler():
    sampler = fs.Sampler(3, 1)
    slots = torch.tensor([sampler.add_request(fs.SamplingParams(temperature=0, presence_penalty=9.0))])
    step = torch.compile(lambda logits: sampler.sample_tokens(logits * 2, slots).tokens + 10, backend="eager")
    assert [step(torch.tensor([[0.0, 1.0, 2.0]])).item() for _ in range(3)] == [12, 11, 10]


@pytest.mark.needs_gpu
@pytest.mark.parametrize("top_n", [None, 3])
def test_one_cuda_graph_serves_any_mix_of_requests(top_n):
    rng, requests, preempted, batch_size = random.Random(0), {}, [], 8
    sampler = fs.Sampler(VOCAB_SIZE, 6, device="cuda")
    logits, slots = torch.zeros(batch_size, VOCAB_SIZE, device="cuda"), torch.full((batch_size,), -1, device="cuda")
    bitmask = fs.bitmask(VOCAB_SIZE, allowed=[[0]] * batch_size).cuda()
    sampler.sample_tokens(logits, slots, bitmask=bitmask, top_n=top_n)  # compiles the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = sampler.sample_tokens(logits, slots, bitmask=bitmask, top_n=top_n)

    for _ in range(40):
        host_logits, grammars = make_logits(batch_size), [choose_grammar_ids(rng) for _ in range(batch_size)]
        logits.copy_(host_logits)
        bitmask.copy_(fs.bitmask(VOCAB_SIZE, allowed=grammars))
        torch.cuda.set_sync_debug_mode("error")
        try:
            update_requests(rng, sampler, requests, preempted)
            host_slots, row_requests = choose_slots(rng, sampler, requests)
            slots.fill_(-1)[: len(host_slots)].copy_(torch.tensor(host_slots).pin_memory(), non_blocking=True)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for row, request in enumerate(row_requests):
            assert_row_matches(output, row, request, host_logits, grammars[row], top_n, "raw")


@pytest.mark.needs_gpu
def test_eager_calls_do_not_sync_and_take_effect_in_stream_order():
    sampler, logits = fs.Sampler(VOCAB_SIZE, 1, device="cuda"), torch.zeros(1, 2, VOCAB_SIZE, device="cuda")
    draft = torch.zeros(1, 1, dtype=torch.int64, device="cuda")

    def run_request(token):
        slot = sampler.add_request(fs.SamplingParams(allowed_token_ids=[token], frequency_penalty=1.0), [1, 2], [3])
        results = sampler.sample_tokens(logits[:, 0], [slot]).tokens, sampler.verify_draft(logits, [slot], draft).tokens
        sampler.remove_request(slot)
        return torch.cat([results[0], results[1][0]])

    run_request(1)
    torch.cuda._sleep(10**8)  # the host runs ahead of the GPU, and must not reuse memory that has yet to be read
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run_request(token) for token in range(1, 20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(results).tolist() == [[token, token, -1] for token in range(1, 20)]
