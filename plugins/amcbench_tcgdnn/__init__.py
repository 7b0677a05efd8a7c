"""TCGDNN, its denoiser, its ablations and its paper's experiments."""

from functools import partial

from amcbench import Model, Paper, Preprocessor, hookimpl
from amcbench_tcgdnn.denoiser import SvdEntropy
from amcbench_tcgdnn.network import Tcgdnn
from amcbench_tcgdnn.paper import PAPER

_VIEW = ("unit_rms", "iq_ap")
_DENOISED_VIEW = ("svd_entropy", *_VIEW)


@hookimpl
def amcbench_preprocessors() -> list[Preprocessor]:
    description = "Hankel SVD denoising of I and of Q, with the rank chosen by entropy"
    options = {"window": 32, "threshold": 0.9}
    return [Preprocessor("svd_entropy", SvdEntropy, description, options, cached=True, version="1")]


@hookimpl
def amcbench_models() -> list[Model]:
    variants = [
        (
            "tcgdnn",
            "improved_se",
            _DENOISED_VIEW,
            "Denoiser, three convolution streams, SE and GRU",
        ),
        ("tcgdnn_a", "none", _VIEW, "TCGDNN without denoiser or attention"),
        ("tcgdnn_b", "none", _DENOISED_VIEW, "TCGDNN without attention"),
        ("tcgdnn_c", "cbam", _DENOISED_VIEW, "TCGDNN with CBAM attention"),
        ("tcgdnn_d", "se", _DENOISED_VIEW, "TCGDNN with plain SE attention"),
    ]
    return [
        Model(
            name,
            partial(Tcgdnn, attention=attention),
            f"{description} (reconstructed from the paper's text)",
            preprocessors,
            citation=PAPER.title,
            version="1",
        )
        for name, attention, preprocessors, description in variants
    ]


@hookimpl
def amcbench_papers() -> list[Paper]:
    return [PAPER]
