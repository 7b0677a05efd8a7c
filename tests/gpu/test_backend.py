import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from amcbench.data import loader
from amcbench.devices import allow_tf32, configure_device, get_default_precision, select_device
from amcbench.models.resolve import resolve_model
from amcbench.training.backends import select_backend
from amcbench.training.backends.cuda import graphs
from amcbench.training.backends.cuda.backend import CudaGraphBackend
from amcbench.training.backends.cuda.recurrent import run_recurrence
from amcbench.training.backends.eager import BackendConfig
from amcbench.training.objective import Objective, validate
from amcbench.training.recipes import resolve_recipe
from amcbench.training.trainer import TimeLimitError, TrainerOptions
from amcbench_recipes.augmentations import rotate_phase
from networks import get_results, make_backend, make_batch, make_network, make_trainer, train_step

GPU = torch.device("cuda:0")
PRECISIONS = "float32", "tf32", "bfloat16"


@pytest.fixture(autouse=True)
def configured_device(require_gpu):
    with configure_device(GPU, None):
        yield


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def train_four_steps(backend, device=GPU):
    batches = (make_batch(seed, size, device) for seed, size in enumerate([16, 16, 5, 16]))
    return torch.stack([train_step(backend, *batch, 3e-3)[0] for batch in batches])


def make_gpu_trainer(path, recipe, precision="tf32", **options):
    network = make_network(dropout=0.2)
    network.gru = nn.GRU(48, 8, 2, batch_first=True, dropout=0.3)
    options["augmentations"] = [rotate_phase] * ("rotate" in recipe)
    return make_trainer(path, network, recipe, 0, GPU, precision, **options)


def test_float32_matches_the_cpu():
    on_gpu, on_cpu = make_backend(make_network(), device=GPU), make_backend(make_network())
    losses = train_four_steps(on_gpu)
    assert on_gpu.graphs[False]
    torch.testing.assert_close(losses, train_four_steps(on_cpu, "cpu"), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("recipe", "precision"),
    [
        *(("paper", precision) for precision in PRECISIONS),
        ("strong:augmentations=rotate:plain_share=0.4", "bfloat16"),
        *((f"short:optimiser={name}", "tf32") for name in ("sgd", "nadam", "rmsprop", "adagrad")),
    ],
)
def test_graph_equals_eager_execution(tmp_path, monkeypatch, caplog, recipe, precision):
    graphed = make_gpu_trainer(tmp_path / "graphed", recipe, precision)
    graphed.fit()
    assert "This model" not in caplog.text
    assert graphed.backend.graphs
    assert all(graphed.backend.graphs.values()) == ("adagrad" not in recipe)
    monkeypatch.setattr(CudaGraphBackend, "_capture", lambda *_: None)
    eager = make_gpu_trainer(tmp_path / "eager", recipe, precision)
    eager.fit()
    assert_equal(get_results(graphed), get_results(eager))


@pytest.mark.parametrize("recipe", ["paper", "strong:augmentations=rotate:plain_share=0.4"])
def test_resumed_run_equals_an_unbroken_one(tmp_path, recipe):
    unbroken = make_gpu_trainer(tmp_path / "unbroken", recipe)
    unbroken.fit()
    for num_steps in 3, 8:
        interrupted = make_gpu_trainer(tmp_path / "resumed", recipe)
        interrupted.fit(num_steps)
        interrupted.options = TrainerOptions(deadline=0)
        with pytest.raises(TimeLimitError):
            interrupted.fit()
    resumed = make_gpu_trainer(tmp_path / "resumed", recipe)
    assert len(resumed.history) == 1
    resumed.fit()
    assert_equal(get_results(resumed), get_results(unbroken))


def test_checkpoint_from_a_gpu_resumes_on_the_cpu_and_back(tmp_path):
    for num_epochs, device in enumerate([GPU, "cpu", GPU]):
        trainer = make_trainer(tmp_path / "checkpoint", make_network(), "strong", device=device)
        assert len(trainer.history) == num_epochs
        trainer.fit(9)
    assert trainer.backend.graphs[False]
    assert trainer.history[-1].training_loss < trainer.history[0].training_loss


def test_streamed_frames_train_as_resident_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(loader, "WINDOW_BYTES", 48 * 128)
    resident = make_gpu_trainer(tmp_path / "resident", "strong")
    monkeypatch.setattr(loader, "_MAX_FREE_MEMORY_FRACTION", 0)
    streamed = make_gpu_trainer(tmp_path / "streamed", "strong")
    resident.fit(), streamed.fit()
    assert streamed.backend.graphs[False]
    assert_equal(get_results(streamed), get_results(resident))


def test_validation_graph_follows_the_weights():
    backend = make_backend(make_network(), device=GPU)
    frames, labels = (tensor.numpy() for tensor in make_batch(size=2050))
    validation = loader.BatchLoader(frames, np.arange(2050), labels, GPU)
    for _ in range(2):
        train_four_steps(backend)
        actual = backend.validate(validation).cross_entropy
        assert backend._validation_graph and backend._can_graph_validation
        assert actual == validate(backend.objective, validation).cross_entropy
        backend.objective.train()


def test_each_replay_draws_new_dropout_masks():
    backend = make_backend(make_network(dropout=0.5), device=GPU)
    assert len({train_step(backend, *make_batch(device=GPU), 0.0)[0].item() for _ in range(4)}) == 4
    assert backend.graphs[False]


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda _, x: x / x.abs().max().item(), "synchroniz"),
        (lambda n, x: setattr(n, "attention", x) or x, "history"),
        (lambda _, x: x * np.random.rand(), "random numbers on the CPU"),
    ],
)
def test_uncapturable_model_trains_eagerly(middle, reason, caplog):
    backend = make_backend(make_network(middle), device=GPU)
    assert train_four_steps(backend).isfinite().all()
    assert backend.graphs == {False: None}
    assert "without a CUDA graph" in caplog.text
    assert reason in caplog.text


def test_failed_capture_has_no_side_effects(monkeypatch):
    def draw_noise():
        torch.manual_seed(0)
        return torch.rand(4, device=GPU)

    stream, expected = torch.cuda.current_stream(), draw_noise()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(graphs, "_call_without_synchronization", lambda function: None)
        graphs.CudaGraph(lambda: torch.rand(4, device=GPU).sum().item())
    assert torch.cuda.current_stream() == stream
    assert torch.equal(draw_noise(), expected)
    backend = make_backend(make_network(dropout=0.2), device=GPU)
    train_four_steps(backend)
    assert backend.graphs[False]


def make_model_backend(name, precision, length, batch_size):
    torch.manual_seed(0)
    model, batch = resolve_model(name), make_batch(size=batch_size, device=GPU, length=length)
    pipeline = model.build(length, 3).to(GPU)
    objective = Objective(pipeline.preprocessors, pipeline.network, model.model).train()
    recipe = replace(resolve_recipe("short"), precision=precision)
    return select_backend(objective, recipe, batch), batch


@pytest.mark.parametrize("name", ["tcn_gru", "mcldnn", "lstm2", "cnn2"])
@pytest.mark.parametrize("preferred", ["tf32", "bfloat16"])
def test_benchmarked_model_gets_every_override_and_a_graph(name, preferred):
    precision = get_default_precision(GPU, preferred)
    backend, batch = make_model_backend(name, precision, 128, 400)
    losses = [train_step(backend, *batch, 1e-3)[0] for _ in range(40)]
    assert backend.graphs[False]
    assert backend.config == BackendConfig(precision)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("layer_class", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    ("hidden_size", "bidirectional", "scale"), [(8, True, 1), (50, False, 0.005), (128, False, 1)]
)
def test_triton_recurrence_matches_float64(layer_class, hidden_size, bidirectional, scale):
    torch.manual_seed(0)
    layer = layer_class(5, hidden_size, 2, batch_first=True, bidirectional=bidirectional).to(GPU)
    is_lstm = layer_class is nn.LSTM
    x = scale * torch.randn(37, 124, 5, device=GPU)
    state = torch.randn(1 + is_lstm, 2 + 2 * bidirectional, 37, hidden_size, device=GPU)

    def compute_results(function, dtype):
        leaves = [t.detach().to(dtype).requires_grad_() for t in (x, state, *layer.parameters())]
        initial_state = list(leaves[1]) if is_lstm else leaves[1][0]
        options = True, 2, 0.0, True, bidirectional, True
        outputs = function(leaves[0], initial_state, leaves[2:], *options)
        loss = sum((1e-7 * (3 * output).sin()).sum() for output in outputs)
        return *outputs, *torch.autograd.grad(loss, leaves)

    with allow_tf32(GPU, "tf32"):
        results = compute_results(run_recurrence, torch.float32)
    with torch.backends.cudnn.flags(enabled=False):
        references = compute_results(torch.lstm if is_lstm else torch.gru, torch.float64)
    for actual, expected in zip(results, references, strict=True):
        assert (actual - expected).norm() < 3e-3 * expected.norm()


def test_auto_device_is_the_gpu():
    assert select_device() == GPU


def test_float32_is_not_tf32_whatever_the_caller_set(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    x, weight = torch.randn(64, 256, 64, device=GPU), torch.randn(256, 256, 3, device=GPU)
    with configure_device(GPU, None):
        for compute in torch.conv1d, lambda x, weight: weight[..., 0] @ x:
            expected = compute(x.double(), weight.double())
            assert (compute(x, weight) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["awn", "fea_t", "tldnn", "tcn_gru"])
def test_seed_determines_the_weights(name, precision):
    def train_weights():
        backend, batch = make_model_backend(name, precision, 1024, 32)
        for _ in range(5):
            train_step(backend, *batch, 1e-3)
        return backend.objective.state_dict()

    assert_equal(train_weights(), train_weights())
