from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from amcbench.inference import onnx as conversion
from amcbench.inference.load import find_trained_rows
from amcbench.inference.onnx import ConversionError, quantize_to_int8, to_onnx
from manual import extract_code_blocks
from signals import CLASSES, MODEL, generate_frames

UNSEEN = generate_frames(seed=1, per_class=10)


def test_export_maps_any_scale_and_batch_size_to_calibrated_probabilities(amcbench, trained):
    amcbench(f"export --models {MODEL} -o sprint.onnx")
    example = {}
    (code,) = (code for code in extract_code_blocks("evaluate.md", "python") if "session" in code)
    exec(code, example)
    session = example["session"]
    assert example["classes"] == CLASSES
    loaded_run = find_trained_rows(Path("leaderboard"), MODEL).load_best_run()
    logits = loaded_run.pipeline(torch.tensor(UNSEEN.iq)).detach()
    expected = (logits / loaded_run.metadata.model_metadata.temperature).softmax(1)
    for num_frames, gain in (50, 1), (1, 3000):
        (actual,) = session.run(["probabilities"], {"frames": gain * UNSEEN.iq[:num_frames]})
        np.testing.assert_allclose(actual, expected[:num_frames], atol=1e-4)
    assert trained.name.encode() not in Path("sprint.onnx").read_bytes()


def test_export_never_overwrites_a_file(trained, amcbench):
    Path("mine.onnx").write_text("mine")
    assert "never replaced" in amcbench(f"export --models {MODEL} -o mine.onnx", 2).stderr
    assert Path("mine.onnx").read_text() == "mine"


def test_unsupported_operator_is_named_and_leaves_no_file(trained, amcbench):
    options = "--dataset train.npz --recipe short --epochs 1 --per-cell 10 --no-figures --no-timing"
    amcbench(f"run --models {MODEL} --preprocess svd_entropy {options}")
    error_output = amcbench(f"export --models {MODEL}+svd_entropy -o new/net.onnx", 2).stderr
    assert "its preprocessor svd_entropy uses aten._linalg_eigh" in error_output
    assert not list(Path("new").iterdir())


def test_atan2_matches_numpy_on_the_axes():
    class Phase(nn.Module):
        def forward(self, frames):
            return torch.atan2(frames[:, 1], frames[:, 0])

    points = np.array(np.meshgrid(*[[-2, -0.0, 0, 1]] * 2), np.float32).reshape(1, 2, -1)
    content, _ = to_onnx(Phase(), torch.tensor(points), {})
    (actual,) = onnxruntime.InferenceSession(content).run(None, {"frames": points})
    np.testing.assert_allclose(actual, np.arctan2(points[:, 1], points[:, 0]), atol=1e-6)


def test_export_rejects_outputs_that_differ_from_pytorch():
    class ExportDependent(nn.Module):
        def forward(self, frames):
            return frames[:, 0] + (0.01 if torch.compiler.is_exporting() else 0.0)

    with pytest.raises(ConversionError, match=r"other outputs in ONNX Runtime, by up to 0\.01"):
        to_onnx(ExportDependent(), torch.tensor(UNSEEN.iq), {})


@pytest.mark.parametrize("create_layer", [lambda: nn.Linear(4, 4), lambda: nn.Conv1d(2, 4, 3)])
def test_int8_keeps_the_bias_of_a_layer_that_is_called_at_two_scales(create_layer):
    class SharedLayer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = create_layer()

        def forward(self, frames):
            inputs = frames[:, 0] if isinstance(self.layer, nn.Linear) else frames
            return self.layer(inputs / 10) + self.layer(inputs)

    torch.manual_seed(0)
    module, frames = SharedLayer(), torch.randn(64, 2, 4)
    content = quantize_to_int8(to_onnx(module, frames, {})[0], frames)
    (actual,) = onnxruntime.InferenceSession(content).run(None, {"frames": frames.numpy()})
    np.testing.assert_allclose(actual, module(frames).detach(), atol=0.08)


def test_int8_export_refuses_a_file_that_loses_accuracy(amcbench, trained, monkeypatch):
    def calibrate_on_zeros(content, frames):
        return quantize_to_int8(content, 0 * frames)

    monkeypatch.setattr(conversion, "quantize_to_int8", calibrate_on_zeros)
    command = f"export --models {MODEL} --int8 --dataset train.npz -o small.onnx"
    assert f"lowers the validation accuracy of {MODEL} from" in amcbench(command, 2).stderr
    assert not Path("small.onnx").exists()
