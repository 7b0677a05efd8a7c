"""The TCGDNN paper's experiments, and its published values."""

from amcbench import Metric, Paper, PaperTable

_SNR_RANGE = (0, 18)
_QAM16_AS_QAM64 = ("QAM16", "QAM64")
_QAM64_AS_QAM16 = ("QAM64", "QAM16")
_HIGH_SNR_METRICS = (
    Metric("Accuracy, 0 to 18 dB", "accuracy", _SNR_RANGE),
    Metric("QAM16 as QAM64", "confusion", _SNR_RANGE, (_QAM16_AS_QAM64,)),
    Metric("QAM64 as QAM16", "confusion", _SNR_RANGE, (_QAM64_AS_QAM16,)),
    Metric("Mean QAM confusion", "confusion", _SNR_RANGE, (_QAM16_AS_QAM64, _QAM64_AS_QAM16)),
)
_PEAK_ACCURACY = Metric("Peak accuracy", "peak_accuracy")

_TABLE_2 = PaperTable(
    "Table 2: comparison with other models",
    "rml10a",
    (
        Metric("Parameters", "parameters"),
        Metric("Epochs", "epochs"),
        Metric("One signal (ms)", "latency_ms"),
        *_HIGH_SNR_METRICS,
        _PEAK_ACCURACY,
    ),
    {
        "tcgdnn": (489_341, 95, 40.808, 0.9116, 0.0380, 0.1040, 0.0710, 0.9254),
        "cldnn": (517_643, 188, 38.280, 0.8223, 0.5560, 0.1400, 0.3480, 0.8536),
        "cnn2": (1_592_383, 154, 29.988, 0.8266, 0.5690, 0.3610, 0.4650, 0.8381),
        "resnet": (3_098_283, 125, 44.333, 0.8255, 0.7130, 0.1660, 0.4395, 0.8368),
        "gru2": (151_179, 106, 33.267, 0.8405, 0.4810, 0.3810, 0.4310, 0.8518),
        "dae": (1_063_659, 242, 46.358, 0.8575, 0.3550, 0.3810, 0.3680, 0.8772),
        "lstm2": (201_099, 114, 30.400, 0.8382, 0.6290, 0.2820, 0.4555, 0.8527),
    },
    "Peak accuracy is from the paper's text. Its count for TCGDNN includes 24 batch-norm "
    "statistics, which are not trained. Its times are from Keras on a GeForce RTX 2050.",
)

_TABLE_3 = PaperTable(
    "Table 3: ablations",
    "rml10a",
    (*_HIGH_SNR_METRICS, _PEAK_ACCURACY),
    {
        "tcgdnn": (0.9125, 0.0380, 0.1040, 0.0710, 0.9254),
        "tcgdnn_a": (0.8935, 0.1390, 0.2410, 0.1900, None),
        "tcgdnn_b": (0.8995, 0.0730, 0.2760, 0.1745, None),
        "tcgdnn_c": (0.8596, 0.1190, 0.4320, 0.2755, None),
        "tcgdnn_d": (0.8988, 0.0700, 0.2490, 0.1595, None),
    },
    "The paper gives TCGDNN's accuracy as 91.25% here and as 91.16% in Table 2.",
)

PAPER = Paper(
    "tcgdnn",
    "A Three-Channel Improved SE Attention Mechanism Network Based on SVD for High-Order Signal "
    "Modulation Recognition",
    # DenseNet appears only among the paper's confusion matrices.
    models=tuple(dict.fromkeys([*_TABLE_2.published, "densenet", *_TABLE_3.published])),
    tables=(_TABLE_2, _TABLE_3),
    confusion_snr=4,
)
