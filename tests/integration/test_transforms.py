"""Every call under every transform, derivatives of every order and mode, and tensors without plain memory."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fastsample as fs

from ..support.calls import call_everything, make_call_inputs
from ..support.checks import INF, NAN
from ..support.rows import make_flat_logits

ROW = [0.0, 1.0, 2.0, -1.0]
FILTERS = {"temperature": 0.5, "top_k": 3}


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def compile_for_any_batch(function, example_inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for tensor in example_inputs:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    compiled(example_inputs[0].requires_grad_(), *example_inputs[1:])
    return torch.compiler.set_stance("fail_on_recompile")(compiled)


def export_for_any_batch(function, example_inputs, strict=False, decompose=False):
    """The example logits require no gradient, so the graph must acquire its derivatives when it runs."""
    shapes = [({0: torch.export.Dim("batch", min=2)},) * len(example_inputs)]
    program = torch.export.export(FunctionModule(function), example_inputs, dynamic_shapes=shapes, strict=strict)
    return (program.run_decompositions({}) if decompose else program).module()


def map_over_copies(function, _):
    """The second entry holds the arguments, and the first holds them with their rows reversed."""

    def call_batched(*arguments):
        entries = [torch.stack([argument.flip(0), argument]) for argument in arguments]
        return [result[1] for result in vmap(function, randomness="different")(*entries)]

    return call_batched


TRANSFORMS = {
    "compile": compile_for_any_batch,
    "export": export_for_any_batch,
    "strict export, decomposed": functools.partial(export_for_any_batch, strict=True, decompose=True),
    "make_fx": lambda function, example_inputs: make_fx(function, tracing_mode="symbolic")(*example_inputs),
    "vmap": map_over_copies,
    "checkpoint": lambda function, _: functools.partial(checkpoint, function, use_reentrant=False),
}


def compute_values_and_gradients(function, arguments):
    logits = arguments[0].clone().requires_grad_()
    results = function(logits, *arguments[1:])
    float_results = [result for result in results if result.is_floating_point()]
    weighted = [result.nan_to_num(neginf=0).sin().sum() * index for index, result in enumerate(float_results, 1)]
    return list(results), torch.autograd.grad(sum(weighted), logits)


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_call_under_every_transform(transform):
    transformed, arguments = TRANSFORMS[transform](call_everything, make_call_inputs(4)), make_call_inputs(5)
    expected = compute_values_and_gradients(call_everything, arguments)
    torch.testing.assert_close(compute_values_and_gradients(transformed, arguments), expected, rtol=1e-5, atol=1e-4)


def call_extra_filters(logits, ids, temperature, bitmask):
    settings = {"top_n_sigma": 2 * temperature, "top_k": 20, "top_p": 0.9, "eta_cutoff": 0.01, "filter_order": "joint"}
    settings |= {"bitmask": bitmask, "bias": fs.compute_dry_bias((ids % 2).repeat(1, 4), multiplier=temperature)}
    return (
        fs.probs(logits, typical_p=temperature / 2, xtc_probability=0.5, **settings),
        *fs.sample_with_logprobs(logits, mode="filtered", seed=3, position=0, stream_index=ids[:, 1], **settings),
        *fs.sample_with_logprobs(logits, mode="adjusted", temperature=0, bitmask=bitmask),
    )


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["export", "vmap", "checkpoint"])
def test_the_extra_filters_keep_their_gradients(transform):
    transformed, arguments = TRANSFORMS[transform](call_extra_filters, make_call_inputs(4)), make_call_inputs(5)
    expected = compute_values_and_gradients(call_extra_filters, arguments)
    torch.testing.assert_close(compute_values_and_gradients(transformed, arguments), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_every_operator_runs_on_the_kernels(launches):
    arguments = make_call_inputs(2, "cuda" if torch.cuda.is_available() else "cpu")
    with forward_ad.dual_level():  # in which every call goes through its operator
        actual = compute_values_and_gradients(call_everything, arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSAMPLE_BACKEND", "torch")
        expected = compute_values_and_gradients(call_everything, arguments)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_export_with_counts_that_depend_on_a_dynamic_size():
    def call_with_sizes(logits, history):
        length = history.shape[1]
        return (
            fs.sample(logits, top_k=length, seed=length, position=length),
            fs.topk(logits, length).indices,
            fs.kept_tokens(logits, top_k=length),
            fs.multinomial((logits == logits.amax(1, True)).float(), length, True),
        )

    logits, shapes = make_flat_logits(3, 50), [(None, {1: torch.export.Dim("length", min=2, max=40)})]
    program = torch.export.export(FunctionModule(call_with_sizes), (logits, torch.zeros(3, 4)), dynamic_shapes=shapes)
    history = torch.zeros(3, 7)
    torch.testing.assert_close(program.module()(logits, history), call_with_sizes(logits, history))


def make_top_logprobs_call(mode):
    return lambda x: fs.sample_with_logprobs(x, top_n=2, mode=mode, seed=0, position=0, **FILTERS).top_logprobs


# Each call with a float result, and the same function of ROW in plain torch.
FLOAT_RESULTS = {
    "probs": (lambda x: fs.probs(x, **FILTERS)[:3], lambda x: (x[:3] / 0.5).softmax(0)),
    "filter_logits": (lambda x: fs.filter_logits(x, **FILTERS)[:3] ** 3, lambda x: x[:3] ** 3),
    "threshold": (lambda x: fs.threshold(x, top_k=2).logit ** 3, lambda x: x[1] ** 3),
    "raw": (make_top_logprobs_call("raw"), lambda x: x.log_softmax(0)[[2, 1]]),
    "tempered": (make_top_logprobs_call("tempered"), lambda x: (x / 0.5).log_softmax(0)[[2, 1]]),
    "filtered": (make_top_logprobs_call("filtered"), lambda x: (x[:3] / 0.5).log_softmax(0)[[2, 1]]),
    "drawn": (lambda x: fs.sample_with_logprobs(x, temperature=0).logprobs, lambda x: x.log_softmax(0)[2]),
    "beam_step": (
        lambda x: fs.beam_step(x.view(1, 2, 2), x[None, :2] * 2, 2).scores[0],
        lambda x: (x.view(2, 2).log_softmax(1) + x[:2, None] * 2).flatten()[[2, 1]],
    ),
    "softmax": (lambda x: fs.softmax(x, temperature=0.5), lambda x: (x / 0.5).softmax(0)),
    "log_softmax": (fs.log_softmax, lambda x: x.log_softmax(0)),
    "topk": (lambda x: fs.topk(x, 2).values ** 3, lambda x: x[[2, 1]] ** 3),
}


def make_autograd_hessian(function):
    return lambda x: torch.autograd.functional.hessian(lambda x: function(x).sin().sum(), x)


def make_tangent_call(function):
    def compute_tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return compute_tangent


def wrap_in_unrelated_grad(function):
    return jacfwd(lambda x: grad(lambda scale: (function(x) * scale).sin().sum())(x.new_ones(())))


DERIVATIVES = {
    "second by autograd": make_autograd_hessian,
    "tangent": make_tangent_call,
    "hessian": hessian,
    "forward twice": lambda function: jacfwd(jacfwd(function)),
    "reverse around vmap": lambda function: jacrev(lambda x: vmap(function)(x[None])),
    "forward around vmap": lambda function: jacfwd(lambda x: vmap(function)(x[None])),
    "forward around grad": wrap_in_unrelated_grad,
}


@pytest.mark.parametrize("name", FLOAT_RESULTS)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_derivatives_equal_torchs(name, derivative):
    actual, expected = (DERIVATIVES[derivative](call)(torch.tensor(ROW).double()) for call in FLOAT_RESULTS[name])
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["probs", "filtered", "beam_step", "topk"])
def test_derivatives_around_the_kernels(device, name):
    torch.testing.assert_close(*(hessian(call)(torch.tensor(ROW, device=device)) for call in FLOAT_RESULTS[name]))


@pytest.mark.parametrize("derivative", ["hessian", "reverse around vmap", "tangent"])
@pytest.mark.slow
def test_compiled_derivatives(derivative):
    function, reference = (DERIVATIVES[derivative](call) for call in FLOAT_RESULTS["probs"])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(torch.tensor(ROW)), reference(torch.tensor(ROW)))


def test_marked_and_greedy_rows_get_no_gradient():
    logits = torch.tensor([[NAN, 0], [0, 1], [0, -INF], [0, 0]], requires_grad=True)
    settings = {"temperature": [1, 0, 1, 1], "on_invalid": "mark"}
    scored = fs.sample_with_logprobs(logits, top_n=1, mode="tempered", **settings)
    (scored.top_logprobs.nansum() + fs.probs(logits, **settings)[:, 0].nansum()).backward()
    assert logits.grad.tolist() == [[0, 0], [0, 0], [0, 0], [0.75, -0.75]]


@pytest.mark.parametrize("differentiate", [grad, jacfwd])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, value: fs.probs(x, temperature=value),
        lambda x, value: fs.probs(x[None], temperature=[value]),
        lambda x, value: fs.threshold(x, bias=x * value).logit,
        lambda x, value: fs.sample_with_logprobs(x, mode="tempered", temperature=value, seed=0, position=0).logprobs,
    ],
)
def test_a_derivative_in_a_setting_is_rejected(differentiate, call):
    with pytest.raises(ValueError, match="must not require a gradient"):
        differentiate(lambda value: call(torch.tensor(ROW), value).sum())(torch.tensor(0.5))


def test_a_derivative_in_a_setting_is_rejected_by_an_outer_transform():
    def compute_slope(temperature):
        return grad(lambda x: fs.probs(x, temperature=temperature)[0])(torch.tensor(ROW))[0]

    with pytest.raises(ValueError, match="must not require a gradient"):
        grad(compute_slope)(torch.tensor(0.5))


def run_seeded_calls(logits, seed):
    slots = torch.stack([logits, -logits])[None]
    return (
        fs.greedy(logits),
        fs.sample(logits, top_p=0.9, seed=seed, position=1),
        fs.sample_with_logprobs(logits, top_n=2, seed=seed, position=1).top_logprobs,
        fs.probs(logits, top_k=3),
        fs.softmax(logits, temperature=seed / 4 + 1),
        *fs.topk(logits, 3),
        *fs.beam_step(slots, slots[:, :, 0], 2),
        *fs.verify_draft(slots, seed.view(1, 1), seed=seed, position=0),
    )


def test_vmap_equals_a_loop(device):
    logits, seeds = make_flat_logits(2, 70).to(device), torch.arange(2, device=device)
    looped = [torch.stack(parts) for parts in zip(*map(run_seeded_calls, logits, seeds), strict=True)]
    torch.testing.assert_close(vmap(run_seeded_calls)(logits, seeds), looped)


def test_vmap_of_topk_on_long_rows_and_of_no_rows():
    logits = make_flat_logits(3, 50_000)
    torch.testing.assert_close(tuple(vmap(lambda row: fs.topk(row, 5), 1)(logits.t())), tuple(logits.topk(5)))
    assert vmap(fs.greedy)(logits[:0]).shape == (0,)


@pytest.mark.parametrize("draw", [fs.sample, lambda row: fs.multinomial(row + 1, 1)])
def test_vmap_decides_the_randomness(draw):
    logits = torch.zeros(4, 50_000)
    assert len(vmap(draw, randomness="different")(logits).unique()) == 4
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(draw)(logits)
    unbatched = vmap(lambda _: draw(logits[0]), randomness="different")(logits)
    assert len(unbatched.unique()) == 4


@pytest.mark.parametrize(
    "traced",
    [
        lambda logits, seed: functionalize(run_seeded_calls)(logits, seed),
        lambda logits, seed: make_fx(run_seeded_calls)(-logits, seed + 1)(logits, seed),
        lambda logits, seed: make_fx(run_seeded_calls, tracing_mode="fake")(-logits, seed + 1)(logits, seed),
    ],
    ids=["functionalize", "make_fx", "make_fx on fake tensors"],
)
def test_tracers_see_every_call(device, traced):
    arguments = make_flat_logits(1, 70)[0].to(device), torch.tensor(3, device=device)
    torch.testing.assert_close(traced(*arguments), run_seeded_calls(*arguments))


@pytest.fixture
def no_backend(monkeypatch):
    for name in fs._torch.__all__:
        monkeypatch.setattr(fs._torch, name, lambda *_: pytest.fail("the tensor reached a backend"))


def test_tensors_without_values_give_shapes(no_backend):
    logits = make_flat_logits(2, 8_192)

    def list_shapes(logits):
        results = fs.sample(logits), fs.softmax(logits, temperature=0.5), fs.topk(logits, 3).values
        return [result.shape for result in (*results, fs.multinomial(logits, 1))]

    expected = [(2,), (2, 8_192), (2, 3), (2, 1)]
    assert list_shapes(logits.to("meta")) == expected
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert list_shapes(logits) == list_shapes(mode.from_tensor(logits)) == expected


@pytest.fixture
def sharded():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield distribute_tensor(torch.rand(2, 8_192), init_device_mesh("cpu", (1,)), [Shard(1)])
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_drop_ins_act_on_a_dtensor_as_torch_does(sharded, no_backend):
    def call_drop_ins(values):
        return fs.softmax(values), fs.log_softmax(values, temperature=0.5), *fs.topk(values, 3)

    full_tensor = sharded.full_tensor()
    expected = full_tensor.softmax(1), (full_tensor / 0.5).log_softmax(1), *full_tensor.topk(3)
    for run in (call_drop_ins, torch.compile(call_drop_ins, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close([result.full_tensor() for result in run(sharded)], expected)
    try:
        shape = torch.multinomial(sharded, 2).shape
    except NotImplementedError:  # in older releases of torch
        with pytest.raises(NotImplementedError):
            fs.multinomial(sharded, 2)
    else:
        assert fs.multinomial(sharded, 2).shape == shape


def test_other_calls_reject_a_dtensor(sharded, no_backend):
    with pytest.raises(TypeError, match="logits must not be a DTensor"):
        fs.sample(sharded)
    with pytest.raises(TypeError, match="bias must not be a DTensor"):
        fs.probs(torch.zeros(2, 8_192), bias=sharded)


def test_a_wrapper_is_served_through_the_tensors_inside_it(device):
    logits = make_flat_logits(2, 70).to(device)
    tokens = fs.greedy(TwoTensor(logits, -logits))
    assert (tokens.a.tolist(), tokens.b.tolist()) == (logits.argmax(1).tolist(), logits.argmin(1).tolist())


@pytest.mark.parametrize("wrap", [lambda x: TwoTensor(x, x), lambda x: x.to_sparse()])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, wrap: fs.sample(x[0], temperature=wrap(x[0, :, 0])),
        lambda x, wrap: fs.sample(x[0], seed=wrap(x[0, :, 0].long()), position=0),
        lambda x, wrap: fs.sample(x[0], bias=wrap(x[0])),
        lambda x, wrap: fs.sample(x[0], penalties=fs.Penalties(wrap(x[0].long()))),
        lambda x, wrap: fs.beam_step(x, wrap(x[:, :, 0]), 1),
        lambda x, wrap: fs.verify_draft(x, wrap(x[:, :1, 0].long())),
        lambda x, wrap: fs.verify_draft(x, x[:, :1, 0].long(), wrap(x[:, :1])),
    ],
)
def test_other_arguments_must_have_plain_memory(no_backend, call, wrap):
    with pytest.raises(TypeError, match=r"own memory|dense tensor"):
        call(torch.ones(1, 2, 3), wrap)


def test_subclasses_with_plain_memory_are_served(device):
    logits = torch.nn.Parameter(torch.tensor([[0.0, 1.0]], device=device))
    assert fs.sample(logits, temperature=torch.nn.Parameter(torch.zeros(1, device=device))).tolist() == [1]
