"""Tests of trained models: attacks, channels, unknown classes and ONNX Runtime."""

from functools import partial

from amcbench import Scenario, Score, hookimpl
from amcbench_scenarios.attacks import score_fgsm, score_pgd
from amcbench_scenarios.channels import score_awgn, score_fading
from amcbench_scenarios.deployment import score_int8, score_onnx
from amcbench_scenarios.open_set import score_open_set


@hookimpl
def amcbench_scenarios() -> list[Scenario]:
    create_sweep = partial(Scenario, max_frames=4400, version="1")
    create_attack = partial(
        create_sweep,
        options={"psr": (-30.0, -25.0, -20.0, -15.0, -10.0, -5.0)},
        unit="dB relative to the frame",
        scores=(Score("noise_accuracy"),),
    )
    create_deployment = partial(
        Scenario,
        scores=(
            Score("bytes", "bytes", higher_is_better=False),
            Score("latency_ms", "ms", higher_is_better=False),
        ),
        version="1",
    )
    return [
        create_attack("fgsm", score_fgsm, "An untargeted L2 attack with one gradient step."),
        create_attack("pgd", score_pgd, "An untargeted L2 attack by projected gradient descent."),
        create_sweep(
            "awgn",
            score_awgn,
            "Added white Gaussian noise.",
            {"snr": (-5.0, 0.0, 5.0, 10.0, 20.0)},
            unit="dB of frame power over added noise",
        ),
        create_sweep(
            "fading",
            score_fading,
            "A Rayleigh multipath channel with an exponential delay profile.",
            {"delay": (0.5, 1.0, 2.0, 4.0, 8.0)},
            unit="samples of delay spread",
        ),
        Scenario(
            "open_set",
            score_open_set,
            "Rejection of the classes that the model lacks.",
            scores=(Score("auroc"), Score("fpr95", higher_is_better=False), Score("oscr")),
            version="1",
        ),
        create_deployment("onnx", score_onnx, "The exported file, on one ONNX Runtime thread."),
        create_deployment("int8", score_int8, "The same, after static int8 quantization."),
    ]
