"""Recent models with public code."""

from functools import partial

from amcbench import Metric, Model, Paper, PaperTable, hookimpl
from amcbench_modern.amc_net import AmcNet
from amcbench_modern.awn import Awn, compute_wavelet_loss
from amcbench_modern.fea_t import FeaT
from amcbench_modern.iqformer import IqFormer
from amcbench_modern.tldnn import Tldnn
from amcbench_modern.ulcnn import Ulcnn


@hookimpl
def amcbench_models() -> list[Model]:
    modern = partial(Model, preprocessors=("iq",), groups=("modern",), version="1")
    return [
        modern(
            "iqformer",
            IqFormer,
            "I/Q and spectrogram, LSTM, convolutions and additive attention",
            citation="github.com/WestdoorSad/IQFormer",
        ),
        modern(
            "tldnn",
            Tldnn,
            "A transformer with talking heads, then four LSTM layers",
            preprocessors=("ap_range",),
            citation="github.com/qyp2000/TLDNN",
        ),
        modern(
            "amc_net",
            AmcNet,
            "Spectral correction, convolutions and attention over channels",
            citation="github.com/zjwfufu/AMC-Net",
        ),
        modern(
            "awn",
            Awn,
            "Convolutions and an adaptive wavelet decomposition",
            extra_loss=compute_wavelet_loss,
            citation="github.com/zjwfufu/AWN",
        ),
        modern(
            "fea_t",
            FeaT,
            "Eight transformer layers; below 512 samples, the IQFormer authors' variant",
            citation="github.com/YTao-Chen/FEA-T",
        ),
        modern(
            "ulcnn",
            Ulcnn,
            "A complex convolution and six separable units",
            citation="github.com/BeechburgPieStar/ULCNN",
        ),
    ]


@hookimpl
def amcbench_papers() -> list[Paper]:
    table = PaperTable(
        "Abstract: accuracy on RadioML2016.10a",
        "rml10a",
        (Metric("Accuracy", "accuracy"),),
        {"ulcnn": (0.6247,)},
        "From arXiv:2208.04659, which trains for 200 epochs on four rotations of each frame.",
    )
    return [Paper("ulcnn", "ULCNN", ("ulcnn",), (table,))]
