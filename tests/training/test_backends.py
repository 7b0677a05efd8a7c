import copy
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amcbench import InputError
from amcbench.data.loader import Batches
from amcbench.devices import get_default_precision, get_supported_precision
from amcbench.training.backends.cuda.backend import CaptureError, require_same_updates
from amcbench.training.backends.cuda.graphs import get_capture_blocker
from amcbench.training.backends.eager import PLAIN_FLOAT32, BackendConfig, forward_backward
from amcbench.training.backends.overrides import get_overrides
from amcbench.training.backends.parity import require_cpu_parity
from amcbench.training.snapshot import preserve_state
from amcbench.utils.random_state import seed_everything
from networks import Network, make_backend, make_batch, make_network, make_objective, train_step

CPU = torch.device("cpu")
FLOAT32, BFLOAT16 = BackendConfig("float32"), BackendConfig("bfloat16")
WITHOUT_CONVOLUTION = BackendConfig("bfloat16", ("float32", "linear", "recurrence", "dropout"))


def test_backend_equals_a_plain_pytorch_loop():
    network, reference = make_network(), make_network()
    backend = make_backend(network)
    optimizer = torch.optim.AdamW(reference.parameters(), eps=1e-4, weight_decay=0.01)
    assert backend.config == FLOAT32
    for seed, (size, learning_rate) in enumerate([(16, 1e-2), (16, 3e-3), (5, 1e-3)]):
        frames, labels = make_batch(seed, size)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        logits = reference(frames)
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        expected = [loss.item() * size, (logits.argmax(1) == labels).sum().item()]
        actual = train_step(backend, frames, labels, learning_rate).tolist()
        assert actual == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=2e-5, rtol=1e-4)


def test_bfloat16_learns_and_keeps_float32_weights():
    network = make_network(dropout=0.2)
    backend = make_backend(network, "bfloat16")
    losses = [train_step(backend, *make_batch(seed), 1e-2)[0] for seed in range(25)]
    assert backend.config.precision == "bfloat16"
    assert losses[-1] < losses[0] / 2
    assert {parameter.dtype for parameter in network.parameters()} == {torch.float32}


def test_select_backend_has_no_side_effects():
    network = make_network(dropout=0.2).eval()
    weights, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    backend = make_backend(network, "bfloat16")
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module.training for module in network.modules())
    assert all(parameter.grad is None for parameter in network.parameters())
    assert not any(member.state for member in backend.optimizers.members)


@pytest.mark.parametrize(("first", "second"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_resumed_backend_keeps_its_config_and_is_bitwise_equal(first, second):
    original, resumed = make_network(dropout=0.2), make_network(dropout=0.2)
    backends = make_backend(original, first), make_backend(resumed, second)
    train_step(backends[0], *make_batch(1), 1e-2)
    resumed.load_state_dict(original.state_dict())
    backends[1].load_state_dict(backends[0].state_dict())
    for backend in backends:
        torch.manual_seed(5)
        for seed in 2, 3:
            train_step(backend, *make_batch(seed), 1e-2)
    torch.testing.assert_close(resumed.state_dict(), original.state_dict(), atol=0, rtol=0)


def write_through_view(network, x):
    if network.training:
        x = x.clone()
        x.view(len(x), -1)[:, ::2] = 0
    return x


def add_noise(network, x):
    return x + torch.rand_like(x) if network.training else x


@pytest.mark.parametrize(
    ("middle", "expected", "message"),
    [
        (lambda _, x: x.view(len(x), -1).view(x.shape), BFLOAT16, ""),
        (lambda _, x: torch.fft.fft(x).abs(), BFLOAT16, ""),
        (lambda n, x: checkpoint(n.stem[3], x, use_reentrant=True), BFLOAT16, ""),
        (lambda n, x: checkpoint(n.stem[3], x, use_reentrant=False), PLAIN_FLOAT32, "recomputes"),
        (add_noise, BFLOAT16, ""),
        (lambda _, x: torch.complex(x, x).abs(), FLOAT32, "trains in float32"),
        (lambda _, x: (x + 1000) - 1000, FLOAT32, "above the tolerance of"),
        pytest.param(
            write_through_view,
            WITHOUT_CONVOLUTION,
            "without the overrides of convolution: the relative",
            marks=pytest.mark.skipif(
                "convolution" not in get_overrides("cpu"), reason="no change of layout"
            ),
        ),
    ],
)
def test_select_backend_drops_only_what_fails_the_parity_check(middle, expected, message, caplog):
    backend = make_backend(make_network(middle, dropout=0.2), "bfloat16")
    assert backend.config == expected
    assert message in caplog.text if message else not caplog.text
    assert train_step(backend, *make_batch(1), 1e-3).isfinite().all()


def test_select_backend_overrides_nothing_in_a_tiny_model():
    network = nn.Sequential(nn.Flatten(), nn.Linear(32, 3))
    assert make_backend(network, "bfloat16").config == PLAIN_FLOAT32


def test_default_precision_needs_native_instructions(monkeypatch):
    assert get_default_precision(torch.device("mps"), "bfloat16") == "float32"
    assert get_default_precision(CPU, "tf32") == get_supported_precision(CPU, "tf32") == "float32"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert get_default_precision(CPU, "bfloat16") == "float32"


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
@pytest.mark.parametrize("get_precision", [get_default_precision, get_supported_precision])
def test_precision_is_float32_before_ampere(monkeypatch, get_precision, precision):
    for capability, expected in ((7, 5), "float32"), ((8, 0), precision):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, value=capability: value)
        assert get_precision(torch.device("cuda:0"), precision) == expected


@pytest.mark.parametrize(
    "stale", [None, "frames", "labels", "weights", "masks", "statistics", "learning rate"]
)
def test_replay_check_detects_each_stale_value(stale):
    backend, captured = make_backend(make_network(dropout=0.2)), make_batch(1)
    network, random_state = backend.objective.network, torch.get_rng_state()
    head_weight = network.head.weight.detach().clone()
    train_step(backend, *captured, 1e-2)

    def run_eagerly(batches, learning_rates):
        backend.train_steps(batches, learning_rates.tolist())

    def replay(batches, learning_rates):
        for (frames, labels), learning_rate in zip(batches, learning_rates.tolist(), strict=True):
            if stale == "weights":
                network.head.weight.data.copy_(head_weight)
            if stale == "masks":
                torch.set_rng_state(random_state)
            frames = captured[0] if stale == "frames" else frames
            labels = captured[1] if stale == "labels" else labels
            learning_rate = learning_rates[0].item() if stale == "learning rate" else learning_rate
            backend.train_steps([(frames, labels)], [learning_rate])
            if stale == "statistics":
                network.stem[1].reset_running_stats()

    batches = Batches(*make_batch(2, 64), torch.arange(16)[None])
    optimizer_state = [member.state for member in backend.optimizers.members]
    with pytest.raises(CaptureError, match="differ") if stale else nullcontext():
        require_same_updates(backend, batches, optimizer_state, replay, run_eagerly)


def find_blocker(network):
    objective = make_objective(network)
    step = partial(forward_backward, objective, PLAIN_FLOAT32, *make_batch())
    with preserve_state(objective, CPU):
        return get_capture_blocker(step, objective, CPU, ())


class Counter:
    value = 0


class StatefulNetwork(Network):
    """Holds state of every kind, which `middle` may mutate."""

    def __init__(self, middle):
        super().__init__(middle)
        self.num_steps, self.log, self.counter = 0, {"sizes": []}, Counter()
        self.generator, self.counts = np.random.default_rng(0), np.zeros(2)
        self.register_buffer("total", torch.zeros(()))


MUTATIONS = {
    "attribute": lambda n: setattr(n, "num_steps", n.num_steps + 1) or n.num_steps,
    "new attribute": lambda n: setattr(n, "new", getattr(n, "new", 0) + 1) or n.new,
    "list": lambda n: n.log["sizes"].append(1) or len(n.log["sizes"]),
    "object": lambda n: setattr(n.counter, "value", n.counter.value + 1) or n.counter.value,
    "array": lambda n: np.add(n.counts, 1, out=n.counts)[0],
    "replaced buffer": lambda n: setattr(n, "total", n.total + 1) or n.total,
    "python": lambda _: random.random(),
    "numpy": lambda _: np.random.beta(1, 1),
    "private generator": lambda n: n.generator.random(),
    "torch": lambda _: torch.rand(()),
}


@pytest.mark.parametrize("mutate", MUTATIONS.values(), ids=MUTATIONS)
def test_host_state_survives_the_checks_and_blocks_capture(mutate):
    def get_first_value(run_checks):
        seed_everything(0, 0)
        network = StatefulNetwork(lambda n, x: x * mutate(n))
        if run_checks:
            assert make_backend(network).config == FLOAT32
            assert "Python state" in find_blocker(network)
        return float(mutate(network))

    assert get_first_value(run_checks=True) == get_first_value(run_checks=False)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_retained_autograd_graph_blocks_capture():
    outputs = []
    normalized = make_network()
    nn.utils.weight_norm(normalized.head)
    for network in (
        normalized,
        make_network(lambda n, x: setattr(n, "attention", x) or x),
        make_network(lambda _, x: outputs.append(x) or x),
    ):
        assert "history" in find_blocker(network)
    assert find_blocker(make_network()) is None


def test_lazy_layer_that_only_training_reaches_is_built_and_trained():
    network = make_network(lambda n, x: x + n.extra(x) if n.training else x)
    network.extra = nn.Sequential(nn.LazyConv1d(48, 1), nn.LazyBatchNorm1d())
    backend = make_backend(network)
    initial_weight = network.extra[0].weight.clone()
    assert (backend.config, network.extra[1].num_batches_tracked) == (FLOAT32, 0)
    train_step(backend, *make_batch(), 1e-2)
    assert not torch.equal(network.extra[0].weight, initial_weight)


class MovedNetwork(Network):
    """Uses `device_middle` after its second move, as if that had taken it to another device."""

    num_moves = 0

    def _apply(self, function):
        self.num_moves += 1
        self.middle = self.device_middle if self.num_moves == 2 else self.middle
        return self


@pytest.mark.parametrize(
    ("device_middle", "is_refused"),
    [
        (lambda _, x: x, False),
        (lambda _, x: x.detach(), True),
        (lambda n, x: nn.functional.dropout(x, 0.5, not n.stem[1].training), True),
    ],
)
def test_cpu_parity_is_required_of_another_device(device_middle, is_refused):
    network = MovedNetwork(dropout=0.2)
    network.device_middle = device_middle
    with pytest.raises(InputError, match="--device cpu") if is_refused else nullcontext():
        require_cpu_parity(make_objective(network), *make_batch())
    network.gru = nn.LSTM(48, 8, 2, dropout=0.5)
    with pytest.raises(InputError, match="dropout between recurrent layers"):
        require_cpu_parity(make_objective(network), *make_batch())
