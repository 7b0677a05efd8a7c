import json
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

from amcbench.device_lock import lock_device_exclusive, lock_device_shared
from amcbench.inference.cost import count_cost
from amcbench.models.pipeline import Pipeline
from amcbench.records.record import compute_confusion_by_snr, compute_scores
from fvcore_reference import count_reference_macs


@pytest.mark.filterwarnings("ignore:A single label")
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_scores_agree_with_scikit_learn(frames):
    snr, labels, predicted = np.array(frames).T
    confusion = compute_confusion_by_snr(snr, labels, predicted, 3, 6)
    actual = compute_scores(confusion.sum(axis=0))
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, predicted, average="macro", zero_division=0
    )
    assert actual.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert (actual.precision, actual.recall, actual.f1) == pytest.approx((precision, recall, f1))
    assert confusion.sum(axis=(1, 2)).tolist() == np.bincount(snr, minlength=3).tolist()


class LayerWrapper(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        output = self.call(self.layer, x)
        return output[0] if isinstance(output, tuple) else output


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "network",
    [
        LayerWrapper(nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True)),
        LayerWrapper(nn.LSTM(8, 5, batch_first=True, proj_size=3, bias=False)),
        LayerWrapper(nn.GRU(8, 5, 3), lambda layer, x: layer(x.transpose(0, 1))),
        LayerWrapper(nn.RNN(8, 5, batch_first=True)),
        LayerWrapper(nn.LSTMCell(8, 5), lambda layer, x: layer(x[:, 0])),
        LayerWrapper(nn.GRUCell(8, 5), lambda layer, x: layer(x[:, 0])),
        LayerWrapper(nn.Conv1d(6, 4, 3, padding="same", groups=2)),
        LayerWrapper(nn.ConvTranspose1d(6, 4, 3, stride=2)),
        LayerWrapper(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        LayerWrapper(
            nn.MultiheadAttention(8, 2, batch_first=True), lambda layer, x: layer(x, x, x)
        ),
        LayerWrapper(nn.Sequential(nn.BatchNorm1d(6), nn.LayerNorm(8), nn.Linear(8, 3))),
        LayerWrapper(None, lambda _, x: torch.einsum("bij,bkj->bik", x, x) @ x),
        LayerWrapper(
            nn.Linear(8, 1237), lambda layer, x: torch.einsum("...j,kj->...k", x, layer.weight)
        ),
        LayerWrapper(nn.Linear(8, 3), lambda layer, x: x @ layer.weight[0]),
        LayerWrapper(nn.Linear(8, 3), lambda layer, x: layer(layer.weight.expand(len(x), 3, 8))),
    ],
)
def test_count_cost_matches_fvcore(network):
    cost = count_cost(Pipeline([], (6, 8), network))
    assert (cost.flops, cost.uncounted) == (2 * count_reference_macs(network, (6, 8)), ())
    assert all(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.fft.fft, "fft_fft"),
        (torch.fft.ifft, "fft_ifft"),
        (torch.linalg.svdvals, "linalg_svdvals"),
    ],
)
def test_count_cost_lists_uncounted_operators(function, name):
    cost = count_cost(Pipeline([], (2, 8), LayerWrapper(None, lambda _, x: function(x).abs())))
    assert cost.uncounted == (name,)


def test_profile_reports_published_costs_and_five_trials(amcbench):
    rows = json.loads(
        amcbench("profile --models tcn_gru,mcldnn --frames 2 --device cpu --json").stdout
    )
    assert [(row["model"], row["parameters"], row["macs"], row["flops"]) for row in rows] == [
        ("tcn_gru", 253_451, 32_113_344, 64_226_688),
        ("mcldnn", 406_199, 48_589_568, 97_179_136),
    ]
    assert len(rows[0]["trials_ms"]) == 5
    assert rows[0]["prediction_ms"] == pytest.approx(np.mean(rows[0]["trials_ms"]))
    assert rows[0]["device"].startswith("CPU")


def test_device_lock_pauses_shared_holders_while_held_exclusively():
    cpu, steps, stop = torch.device("cpu"), [], threading.Event()

    def run_steps():
        with lock_device_shared(cpu) as yield_device:
            while not stop.wait(0.002):
                steps.append(None)
                yield_device()

    def wait_until_steps_exceed(num_steps):
        while len(steps) <= num_steps:
            assert worker.is_alive()
            time.sleep(0.01)

    worker = threading.Thread(target=run_steps, daemon=True)
    worker.start()
    wait_until_steps_exceed(0)
    with lock_device_exclusive(cpu):
        num_steps_at_lock = len(steps)
        time.sleep(0.1)
        assert len(steps) == num_steps_at_lock
    wait_until_steps_exceed(num_steps_at_lock)
    stop.set()
    worker.join()
