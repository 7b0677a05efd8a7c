"""The classic baselines."""

from functools import partial

from amcbench import Metric, Model, Paper, PaperTable, Preprocessor, hookimpl
from amcbench_baselines.cgdnet import CgdNet
from amcbench_baselines.cldnn import Cldnn
from amcbench_baselines.cldnn_west import CldnnWest
from amcbench_baselines.cnn1d_pf import Cnn1dPf
from amcbench_baselines.cnn2 import Cnn2
from amcbench_baselines.cnn4 import Cnn4
from amcbench_baselines.cumulants import CumulantFeatures, LinearClassifier
from amcbench_baselines.dae import CROSS_ENTROPY_WEIGHT, compute_reconstruction_loss, dae, dae_td
from amcbench_baselines.densenet import DenseNet
from amcbench_baselines.gru2 import Gru2
from amcbench_baselines.ic_amcnet import IcAmcNet
from amcbench_baselines.lstm2 import Lstm2
from amcbench_baselines.mcformer import McFormer
from amcbench_baselines.mcldnn import Mcldnn
from amcbench_baselines.mcnet import McNet
from amcbench_baselines.oshea2018 import resnet2018, vgg2018
from amcbench_baselines.pet_cgdnn import PetCgdnn
from amcbench_baselines.resnet import ResNet
from amcbench_baselines.vt_cnn2 import VtCnn2

_SURVEY = (
    'Zhang et al., "Deep Learning Based Automatic Modulation Recognition: Models, Datasets, '
    'and Challenges"'
)
_OSHEA_2016 = 'O\'Shea, Corgan and Clancy, "Convolutional Radio Modulation Recognition Networks"'
_OSHEA_2018 = (
    'O\'Shea, Roy and Clancy, "Over-the-Air Deep Learning Based Radio Signal Classification"'
)
_MCFORMER = (
    'Hamidi-Rad and Jain, "MCformer: A Transformer Based Deep Neural Network for Automatic '
    'Modulation Classification"'
)


@hookimpl
def amcbench_preprocessors() -> list[Preprocessor]:
    description = "Higher-order cumulants and instantaneous features, one a row"
    return [Preprocessor("cumulant_features", CumulantFeatures, description, version="1")]


@hookimpl
def amcbench_models() -> list[Model]:
    baseline = partial(
        Model, preprocessors=("iq",), citation=_SURVEY, groups=("baselines",), version="1"
    )
    autoencoder = partial(
        baseline,
        preprocessors=("ap_minmax",),
        extra_loss=compute_reconstruction_loss,
        cross_entropy_weight=CROSS_ENTROPY_WEIGHT,
    )
    oshea2018_baseline = partial(baseline, preprocessors=("unit_rms",), citation=_OSHEA_2018)
    return [
        baseline("cnn2", Cnn2, "Two convolutions"),
        baseline("cnn4", Cnn4, "Four convolutions with pooling"),
        baseline("resnet", ResNet, "Four convolutions with a skip"),
        baseline("densenet", DenseNet, "Four densely connected convolutions"),
        baseline("ic_amcnet", IcAmcNet, "Four convolutions, trained with noise"),
        baseline("mcnet", McNet, "Residual blocks of asymmetric convolutions"),
        baseline("cnn1d_pf", Cnn1dPf, "Parallel, then fused convolutions", preprocessors=("ap",)),
        baseline("lstm2", Lstm2, "Two LSTM layers", preprocessors=("ap",)),
        baseline("gru2", Gru2, "Two GRU layers"),
        baseline("cgdnet", CgdNet, "Three convolutions and a GRU"),
        baseline("cldnn", Cldnn, "Four convolutions and an LSTM"),
        baseline("cldnn_west", CldnnWest, "Three convolutions and an LSTM"),
        baseline("mcldnn", Mcldnn, "Three convolution streams and two LSTM layers"),
        baseline("pet_cgdnn", PetCgdnn, "Phase correction, two convolutions and a GRU"),
        autoencoder("dae", dae, "LSTM autoencoder with a decoder of the whole frame"),
        autoencoder("dae_td", dae_td, "LSTM autoencoder with a decoder shared by all steps"),
        baseline("vt_cnn2", VtCnn2, "Two wide convolutions", citation=_OSHEA_2016),
        oshea2018_baseline("vgg2018", vgg2018, "Seven convolutions with pooling"),
        oshea2018_baseline("resnet2018", resnet2018, "Six residual stacks"),
        baseline(
            "mcformer", McFormer, "A convolution and four transformer layers", citation=_MCFORMER
        ),
        Model(
            "cumulants",
            LinearClassifier,
            "Cumulants and instantaneous features, classified linearly",
            ("cumulant_features",),
            groups=("baselines",),
            version="1",
        ),
    ]


@hookimpl
def amcbench_papers() -> list[Paper]:
    table = PaperTable(
        "Table I: accuracy on RadioML2016.10a",
        "rml10a",
        (Metric("Accuracy", "accuracy"),),
        {"pet_cgdnn": (0.6044,)},
        "The mean over SNRs of the results in its authors' code. Their split is 6:2:2.",
    )
    return [Paper("pet_cgdnn", "PET-CGDNN", ("pet_cgdnn",), (table,))]
