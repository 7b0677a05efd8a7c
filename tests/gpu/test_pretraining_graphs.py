import logging

import pytest

from amcbench import api
from toys import make_tones


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_simclr_and_a_frozen_rnn_train_in_a_cuda_graph(workspace, caplog, precision):
    caplog.set_level(logging.INFO)
    options = {"recipe": "strong:batch=32", "device": "cuda:0", "precision": precision}
    options |= {"dataset": make_tones(length=128).save("long.npz"), "timing": False}
    api.run("gru2_h64", method="simclr", figures=False, **options)
    table = api.run(init="gru2_h64+simclr", freeze=True, figures=False, **options)
    assert "CUDA graph" not in caplog.text  # Every fallback logs these words.
    assert table.converged.item() == 1
