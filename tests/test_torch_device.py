"""The "npu" device: its tensors, its rules, its switches and its random numbers."""

import copy
import io
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import BF16, F16, F32, assert_same_bits, changed, line_of, normal

import jnpu
from jnpu import Device, ops

torch = pytest.importorskip("torch")
functional = torch.nn.functional

import torch.utils.checkpoint  # noqa: E402

from jnpu._torch import arrays, kernels  # noqa: E402

A2 = Device("910b", 1, conv_hf32=True)


@pytest.fixture(autouse=True)
def _a_910b(card):
    card("910b", level=1)


def npu(values):
    return arrays.copied(values).to("npu")


def host(tensor):
    return arrays.to_numpy(tensor.detach().cpu())


def conv(x, w, bias):
    return ops.conv2d(x, w, bias=bias, padding=1, device=A2)


def attend(q, k, v, **options):
    return ops.attention(q, k, v, device=A2, kernel="training", **options)


sdpa = functional.scaled_dot_product_attention
HEADS = [(1, 4, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)]
# fmt: off
MAPPED = {
    "linear": ([(2, 70, 600), (300, 600), (300,)], functional.linear,
               lambda x, w, b: ops.matmul(x, w, bias=b, transpose_b=True, device=A2)),
    "one row": ([(1, 64), (40, 64), (40,)], functional.linear,
                lambda x, w, b: ops.matmul(x, w.T.copy(), bias=b, device=A2)),
    "gradient layout": ([(1200, 8), (1200, 8)], lambda a, b: a.T @ b,
                        lambda a, b: ops.matmul(a, b, transpose_a=True, device=A2)),
    "bmm": ([(3, 5, 40), (3, 40, 6)], torch.bmm, lambda a, b: ops.matmul(a, b, device=A2)),
    "attention": (HEADS, lambda *qkv: sdpa(*qkv, is_causal=True, enable_gqa=True),
                  lambda *qkv: attend(*qkv, causal=True)),
    "prefill in bands": ([(1, 1, 300, 8)] * 3, lambda *qkv: sdpa(*qkv, is_causal=True),
                         lambda *qkv: attend(*qkv, causal=True)),
    "decoding": ([(1, 2, 1, 8), *[(1, 2, 1030, 8)] * 2], sdpa, attend),
    "softmax": ([(3, 300)], lambda x: x.softmax(-1), lambda x: ops.softmax(x, device=A2)),
    "log_softmax": ([(3, 300)], lambda x: x.log_softmax(0),
                    lambda x: ops.log_softmax(x, 0, device=A2)),
    "layer_norm": ([(3, 300), (300,), (300,)], lambda x, *p: functional.layer_norm(x, [300], *p),
                   lambda *args: ops.layer_norm(*args, device=A2)),
    "batch_norm": ([(30, 3, 5)], lambda x: functional.batch_norm(x, None, None, training=True),
                   lambda x: ops.batch_norm(x, device=A2)),
    "conv": ([(2, 5, 6, 6), (4, 5, 3, 3), (4,)],
             lambda *args: functional.conv2d(*args, padding=1), conv),
    "avg_pool": ([(2, 6, 6)], lambda x: functional.avg_pool2d(x, 3),
                 lambda x: ops.avg_pool(x, (3, 3), device=A2)),
    "sum": ([(2, 20000)], lambda x: x.sum(1), lambda x: ops.sum(x, 1, device=A2)),
    "mean": ([(70, 9)], torch.mean, lambda x: ops.mean(x, device=A2)),
    "cumsum": ([(2, 99)], lambda x: x.cumsum(1), lambda x: ops.cumsum(x, device=A2)),
    "add": ([(50, 1), (3,)], torch.add, lambda a, b: ops.add(a, b, device=A2)),
    "large mul": ([(200, 200), (200,)], torch.mul, lambda a, b: ops.mul(a, b, device=A2)),
    "scalar add": ([(99,)], lambda x: x + 0.1001, lambda x: ops.add(x, 0.1001, device=A2)),
    "scalar div": ([(99,)], lambda x: x.div_(3.3), lambda x: ops.div(x, 3.3, device=A2)),
}
# fmt: on


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", MAPPED)
def test_a_torch_op_gives_the_bits_of_its_jnpu_op(name, dtype):
    shapes, in_torch, in_jnpu = MAPPED[name]
    operands = [normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]
    assert_same_bits(host(in_torch(*map(npu, operands))), in_jnpu(*operands))


def test_the_bits_are_not_the_hosts():
    x, w = normal(0, 8, 600), normal(1, 600, 8)
    assert changed(host(npu(x) @ npu(w)), (torch.tensor(x) @ torch.tensor(w)).numpy()) > 0.1


def test_gelu_takes_the_tanh_form_before_the_950(card):
    x = normal(0, 99)

    def honours_the_argument():
        forms = [host(functional.gelu(npu(x), approximate=form)) for form in ("none", "tanh")]
        return changed(*forms) > 0

    assert not honours_the_argument()
    torch.npu.use_compatible_impl(True)
    assert honours_the_argument()
    torch.npu.use_compatible_impl(False)
    card("950")
    assert honours_the_argument()


def test_each_chip_has_torch_npus_precision_defaults(card):
    x = normal(0, 4, 40)

    def product():
        return host(npu(x) @ npu(x.T.copy()))

    assert_same_bits(product(), ops.matmul(x, x.T, device=Device("910b", 1)))
    torch.npu.matmul.allow_hf32 = True
    assert_same_bits(product(), ops.matmul(x, x.T, device=Device("910b", 1, hf32=True)))
    card("310p")
    assert_same_bits(product(), ops.matmul(x, x.T, device=Device("310p", 1, allow_fp16=True)))
    assert host(npu(F16.type([300])).square()) == 65504
    with pytest.raises(jnpu.DtypeError, match="bfloat16"):
        npu(x).bfloat16()


@pytest.mark.filterwarnings("ignore:The NPU has no float64")
def test_double_gives_float32_unless_a_device_is_named():
    x = torch.ones(2, device="npu")
    assert (x.double().dtype, x.to(torch.float64).dtype) == (torch.float32, torch.float32)
    assert x.to("npu", torch.float64).dtype == torch.float64


def test_int64_is_whole():
    assert (torch.tensor([2**40], device="npu") * 3 + 1).tolist() == [3 * 2**40 + 1]


def test_autocast_follows_the_lists():
    x = torch.ones(2, 2, device="npu")
    with torch.npu.amp.autocast():
        low = x @ x
        results = [low, low.exp(), low.softmax(0), low.sum(dtype=low.dtype), low.mean()]
        results.append(torch.addcmul(low, low, x))
    assert [result.dtype.itemsize for result in results] == [2, 4, 4, 2, 2, 4]


@pytest.mark.filterwarnings("ignore:The NPU has no float64")
def test_a_scaler_skips_a_step_that_overflows():
    weight = torch.ones(2, device="npu", requires_grad=True)
    optimiser, scaler = torch.optim.SGD([weight], lr=0.5), torch.npu.amp.GradScaler()
    history = []
    for _ in range(2):
        optimiser.zero_grad()
        scaler.scale(weight.half().float().sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        history.append((weight[0].item(), scaler.get_scale()))
    assert history == [(1, 2**15), (0.5, 2**15)]


def test_float_arithmetic_without_a_rule_names_the_op_and_the_line():
    def spectrum(x):
        return torch.lgamma(x)

    line = line_of(spectrum, "lgamma")
    with pytest.raises(jnpu.UnmodelledOpError, match=rf"aten.lgamma[\s\S]*device.py:{line}"):
        spectrum(torch.ones(3, device="npu"))
    assert spectrum(torch.ones(1)).tolist() == [0]


def test_devices_do_not_mix_except_for_numbers_and_indices():
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="at least two devices"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="one card"):
        torch.ones(3, device="npu:1")
    with pytest.raises(TypeError, match="cpu"):
        x.numpy()
    with pytest.raises(IndexError):
        x.index_add(0, torch.tensor([3], device="npu"), x[:1])
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


def test_views_writes_and_modules_behave_as_on_any_device():
    x = torch.zeros(2, 3, device="npu")
    row = x[1]
    row += 1.5
    torch.mul(row, 2, out=x[0])
    assert x.t_().tolist() == [[3, 1.5]] * 3

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.npu()
    assert model[1].weight is model[0].weight
    twin = copy.deepcopy(model)
    model[0].weight.data = torch.zeros(3, 3, device="npu")
    assert twin[0].weight.any()
    with torch.inference_mode():
        assert model(torch.ones(1, 3, device="npu")).tolist() == [model[1].bias.tolist()]

    stored = io.BytesIO()
    torch.save(twin.state_dict(), stored)
    for place in ("cpu", None):
        loaded = torch.load(io.BytesIO(stored.getvalue()), place, weights_only=True)["0.bias"]
        assert (loaded.device.type, loaded.tolist()) == (place or "npu", twin[0].bias.tolist())


def test_a_checkpoint_loads_straight_onto_the_device():
    x, stored = torch.arange(4.0), io.BytesIO()
    torch.save([x, x[2:], torch.nn.Linear(1, 1).npu().weight], stored)
    whole, part, weight = torch.load(io.BytesIO(stored.getvalue()), map_location="npu")
    part.zero_()
    assert (whole.device.type, whole.tolist()) == ("npu", [0, 1, 0, 0])
    assert isinstance(weight, torch.nn.Parameter)


def test_a_moved_parameter_keeps_its_hooks_and_attributes():
    layer, seen = torch.nn.Linear(1, 1), []
    layer.bias.register_hook(lambda gradient: seen.append(gradient.tolist()))
    layer.bias.tag = "mine"
    layer.npu()(torch.ones(1, device="npu")).backward()
    assert (seen, layer.bias.tag) == ([[1]], "mine")


def test_a_loader_may_pin_its_batches():
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.npu().tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_checkpointing_replays_dropout():
    x = torch.ones(64, device="npu", requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() != [2] * 64


def test_an_error_in_a_backward_pass_is_raised():
    x = torch.ones(2, device="npu", requires_grad=True)
    x.register_hook(lambda gradient: gradient.lgamma())
    with pytest.raises(jnpu.UnmodelledOpError, match="lgamma"):
        x.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(4, 4),
        lambda: torch.nn.GRU(4, 4),
        lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Upsample(scale_factor=2)),
        lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReplicationPad2d(1)),
    ],
)
def test_a_fused_step_of_training_agrees_with_the_cpu(make):
    def trained(device):
        torch.manual_seed(0)
        model, x = make().to(device), torch.randn(2, 3, 4).to(device)
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.1, fused=True)
        model(x)[0].sin().sum().backward()
        optimiser.step()
        return [weight.detach().cpu() for weight in model.parameters()]

    torch.testing.assert_close(trained("npu"), trained("cpu"))


def test_torchs_switch_and_torch_npus_set_the_level():
    import torch_npu

    torch.use_deterministic_algorithms(False)
    assert jnpu.npu.device("910b").level == 0
    with pytest.warns(UserWarning, match="(?i)level"):
        torch_npu.npu.set_deterministic_level(3)
    assert torch.are_deterministic_algorithms_enabled()
    x = normal(0, 1, 20000)
    assert_same_bits(host(npu(x).sum(1)), ops.sum(x, 1, device=Device("910b", 3)))
    with pytest.raises(jnpu.UnmodelledOpError, match="npu_mla_prolog"):
        torch_npu.npu_mla_prolog(npu(x))


def test_each_racing_launch_takes_a_new_key_from_the_run(card):
    updates = npu(normal(0, 200, 8))
    index = torch.zeros(200, dtype=torch.long, device="npu")

    def two_launches(**options):
        card("910b", **options)
        return [host(updates[:1].index_add(0, index, updates)).tobytes() for _ in range(2)]

    first = two_launches(level=0)
    assert first[0] != first[1]
    assert two_launches(key=jnpu.npu.key()) == first
    assert two_launches() != first
    assert len({*two_launches(level=1), *two_launches()}) == 1


def printed(name):
    text = (Path(__file__).parent / "data" / "random.json").read_text()
    (vector,) = (each for each in json.loads(text)["groups"] if each["name"] == name)
    return vector["cases"][0]


def test_the_published_printouts_of_cards(card):
    def assert_prints(values, name):
        case = printed(name)
        shown = host(values).ravel()[case.get("index", ...)]
        np.testing.assert_allclose(shown, case["printed"], rtol=0, atol=6e-5)

    torch.manual_seed(0)
    assert_prints(
        torch.rand(98432, device="npu") + torch.rand(98432, device="npu"), "npu_printed_rand_sum"
    )
    torch.manual_seed(0)
    assert_prints(torch.randn(1823, 781, device="npu").softmax(1), "npu_printed_randn_softmax")
    card("950")
    torch.manual_seed(0)
    assert_prints(torch.rand(5, device="npu"), "gpu_printed_uniform")
    torch.manual_seed(10)
    assert_prints(torch.randn(3, device="npu"), "gpu_printed_normal")


@pytest.mark.parametrize("chip", ["910b", "950"])
def test_samplers_draw_from_the_generator(card, chip):
    card(chip)
    ones = torch.ones(4000, device="npu")
    torch.manual_seed(3)
    expected, following = jnpu.random.Generator(3).bernoulli(4000, 0.75, device=Device(chip))
    assert_same_bits(host(functional.dropout(ones, 0.25) > 0), expected)
    assert abs(expected.mean() - 0.75) < 0.03
    assert_same_bits(host(torch.rand(3, device="npu")), following.rand(3, device=Device(chip))[0])

    weights = torch.tensor([1.0, 0, 3], device="npu")
    for draws in (weights.multinomial(4000, True), weights.expand(4000, 3).multinomial(1)):
        shares = draws.cpu().ravel().bincount() / 4000
        assert shares.tolist() == pytest.approx([0.25, 0, 0.75], abs=0.03)
    assert set(torch.randint(-1, 3, (99,), device="npu").tolist()) == {-1, 0, 1, 2}
    own = [torch.Generator("npu").manual_seed(seed) for seed in (1, 1, 2)]
    first, same, other = (torch.randperm(9, generator=g, device="npu").tolist() for g in own)
    assert first == same != other
    assert sorted(first) == list(range(9))


def test_a_growing_cache_and_new_numbers_compile_nothing():
    def step(keys):
        cache = torch.ones(1, 2, keys, 8, device="npu")
        sdpa(cache[:, :, :1], cache * (1 + 1 / keys), cache)
        return kernels.kernel_for.cache_info().misses

    assert step(9) == step(10) == step(100) < step(300)


def test_jnpu_itself_does_not_import_torch_and_ships_no_torch_npu(tmp_path):
    code = "import sys, importlib.util as u, jnpu; "
    code += "print('torch' in sys.modules, u.find_spec('torch_npu'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "None"]

    (tmp_path / "torch_npu.py").touch()
    code = f"import sys, jnpu; sys.path.append({str(tmp_path)!r}); jnpu.npu.install('910b')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "cannot run beside it" in done.stderr


@pytest.mark.slow
def test_pytorchs_own_samples_agree_or_are_refused():
    """Every fifth op. `python tests/torch_op_db.py` runs them all."""
    pytest.importorskip("expecttest")
    with warnings.catch_warnings(action="ignore"):
        import torch_op_db
    found = torch_op_db.sweep(torch_op_db.op_db[::5])
    assert set(found) == {"agrees", "refused"}, {k: v for k, v in found.items() if k != "agrees"}
    assert len(found["agrees"]) > 4 * len(found["refused"])


def test_weights_stay_on_an_accelerator_until_they_are_written(card, monkeypatch):
    from jnpu._torch import kernels, resident

    uploads = []
    put = resident.jax.device_put
    monkeypatch.setattr(resident, "has_accelerator", lambda: True)
    monkeypatch.setattr(
        resident.jax, "device_put", lambda x, **options: uploads.append(x.size) or put(x, **options)
    )
    kernels._launcher_for.cache_clear()
    card("ascend910b", level=3)
    layer, x = torch.nn.Linear(256, 128, bias=False).npu(), npu(normal(0, 2, 256))
    with torch.no_grad():
        first, second = host(layer(x)), host(layer(x))
        assert uploads.count(256 * 128) == 1
        layer.weight.data[0].mul_(2)
        third = host(layer(x))
    kernels._launcher_for.cache_clear()
    assert_same_bits(first, second)
    assert_same_bits(third[:, 0], 2 * first[:, 0])
