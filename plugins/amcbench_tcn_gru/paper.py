"""The TCN-GRU paper's experiments, and its published values."""

from amcbench import Metric, Paper, PaperTable, Sweep

_OVERALL_METRICS = (
    Metric("Parameters", "parameters"),
    Metric("Validation loss", "validation_loss"),
    Metric("Accuracy", "accuracy"),
    Metric("F1", "f1"),
    Metric("Recall", "recall"),
    Metric("Precision", "precision"),
    Metric("Prediction time (ms)", "prediction_ms"),
)
_TIMING_NOTE = "The paper's times are for the whole test split, on a Quadro RTX 5000."
_CLASSES = "QPSK 8PSK AM-DSB WBFM QAM16 QAM64 PAM4 CPFSK BPSK GFSK AM-SSB"
_PER_CLASS_METRICS = tuple(
    Metric(name, "confusion", (-8, 18), ((name, name),)) for name in _CLASSES.split()
)
_SNR_BAND_METRICS = tuple(
    Metric(f"{min_snr} to {max_snr} dB", "accuracy", (min_snr, max_snr))
    for min_snr, max_snr in [(-20, -10), (-8, 0), (2, 18)]
)

_TABLE_3 = PaperTable(
    "Table 3: scores and cost on RadioML2016.10a",
    "rml10a",
    _OVERALL_METRICS,
    {
        "cnn2": (1_592_383, 1.1434, 0.5698, 0.5819, 0.5698, 0.6733, 43.7356),
        "resnet": (3_098_283, 1.1809, 0.5638, 0.5861, 0.5638, 0.6891, 61.7528),
        "lstm2": (201_099, 1.1196, 0.5849, 0.6033, 0.5849, 0.6945, 29.2208),
        "gru2": (151_179, 1.1292, 0.5692, 0.5866, 0.5692, 0.6801, 25.2324),
        "cgdnet": (124_933, 1.1288, 0.5789, 0.5935, 0.5789, 0.7059, 21.1059),
        "cldnn": (517_643, 1.1002, 0.6056, 0.6275, 0.6056, 0.7206, 64.4990),
        "mcldnn": (406_199, 1.0824, 0.6101, 0.6344, 0.6101, 0.7321, 128.4710),
        "gru2_h64_wop": (38_731, 1.1326, 0.5708, 0.5885, 0.5708, 0.6787, 18.0023),
        "gru2_h64": (38_731, 1.1074, 0.5916, 0.6077, 0.5897, 0.6834, 17.4842),
        "tcn4_wop": (203_531, 1.1285, 0.5758, 0.5945, 0.5738, 0.7031, 113.3784),
        "tcn4": (203_660, 1.1174, 0.5820, 0.6034, 0.5820, 0.7018, 116.3363),
        "tcn_gru_wop": (253_451, 1.0914, 0.6143, 0.6278, 0.6085, 0.7199, 132.2325),
        "tcn_gru": (253_451, 1.0797, 0.6156, 0.6389, 0.6156, 0.7400, 136.1084),
    },
    f"{_TIMING_NOTE} Its parameter counts for tcn4 and tcn4_wop are swapped; compare Table 4.",
)

_TABLE_4 = PaperTable(
    "Table 4: scores and cost on RadioML2016.10b",
    "rml10b",
    _OVERALL_METRICS,
    {
        "cnn2": (1_592_126, 0.9781, 0.5944, 0.5930, 0.5944, 0.6402, 229.6624),
        "resnet": (3_098_154, 0.9631, 0.6123, 0.6259, 0.6123, 0.7001, 325.3973),
        "lstm2": (200_970, 0.8818, 0.6442, 0.6448, 0.6442, 0.6900, 148.6904),
        "gru2": (151_050, 0.8965, 0.6393, 0.6439, 0.6393, 0.7096, 130.3700),
        "cgdnet": (124_676, 0.9386, 0.6217, 0.6255, 0.6217, 0.6785, 114.5280),
        "cldnn": (517_514, 0.9366, 0.6269, 0.6306, 0.6269, 0.7014, 346.8208),
        "mcldnn": (406_070, 0.8864, 0.6462, 0.6444, 0.6462, 0.6761, 705.3022),
        "gru2_h64_wop": (38_666, 0.8985, 0.6402, 0.6403, 0.6386, 0.6913, 103.8465),
        "gru2_h64": (38_666, 0.8936, 0.6398, 0.6447, 0.6392, 0.7172, 106.9712),
        "tcn4_wop": (203_595, 0.9239, 0.6273, 0.6282, 0.6268, 0.6801, 630.0027),
        "tcn4": (203_466, 0.8842, 0.6431, 0.6477, 0.6431, 0.7066, 635.1041),
        "tcn_gru_wop": (253_386, 0.8824, 0.6445, 0.6531, 0.6439, 0.7254, 732.0409),
        "tcn_gru": (253_386, 0.8755, 0.6466, 0.6591, 0.6466, 0.7536, 743.2286),
    },
    _TIMING_NOTE,
)

_TABLE_5 = PaperTable(
    "Table 5: accuracy per class from -8 to 18 dB on RadioML2016.10a",
    "rml10a",
    _PER_CLASS_METRICS,
    {
        "cnn2": (0.785, 0.818, 0.903, 0.379, 0.456, 0.886, 0.960, 0.862, 0.872, 0.859, 0.937),
        "resnet": (0.796, 0.822, 0.942, 0.457, 0.592, 0.770, 0.971, 0.926, 0.924, 0.960, 0.950),
        "lstm2": (0.803, 0.761, 0.801, 0.518, 0.692, 0.464, 0.971, 0.874, 0.850, 0.906, 0.950),
        "gru2": (0.793, 0.789, 0.702, 0.588, 0.625, 0.497, 0.968, 0.889, 0.864, 0.923, 0.943),
        "cgdnet": (0.801, 0.737, 0.967, 0.276, 0.639, 0.613, 0.959, 0.880, 0.871, 0.905, 0.951),
        "cldnn": (0.801, 0.800, 0.936, 0.371, 0.742, 0.641, 0.956, 0.882, 0.857, 0.920, 0.940),
        "mcldnn": (0.851, 0.786, 0.896, 0.436, 0.856, 0.744, 0.976, 0.883, 0.901, 0.941, 0.936),
        "tcn_gru": (0.859, 0.828, 0.718, 0.617, 0.877, 0.901, 0.979, 0.879, 0.884, 0.924, 0.932),
    },
)

_TABLE_6 = PaperTable(
    "Table 6: accuracy per class from -8 to 18 dB on RadioML2016.10b",
    "rml10b",
    _PER_CLASS_METRICS[:-1],  # 10b has no AM-SSB.
    {
        "cnn2": (0.817, 0.866, 0.972, 0.362, 0.553, 0.710, 0.969, 0.929, 0.894, 0.947),
        "resnet": (0.790, 0.921, 0.950, 0.375, 0.775, 0.884, 0.960, 0.904, 0.893, 0.945),
        "lstm2": (0.839, 0.823, 0.944, 0.413, 0.864, 0.960, 0.974, 0.933, 0.882, 0.946),
        "gru2": (0.858, 0.789, 0.958, 0.388, 0.881, 0.936, 0.973, 0.931, 0.885, 0.943),
        "cgdnet": (0.798, 0.818, 0.953, 0.371, 0.789, 0.774, 0.971, 0.923, 0.892, 0.927),
        "cldnn": (0.809, 0.822, 0.949, 0.354, 0.835, 0.810, 0.957, 0.915, 0.885, 0.937),
        "mcldnn": (0.798, 0.834, 0.952, 0.377, 0.890, 0.951, 0.973, 0.910, 0.875, 0.944),
        "tcn_gru": (0.881, 0.798, 0.893, 0.452, 0.893, 0.962, 0.975, 0.927, 0.888, 0.952),
    },
)


def _create_snr_band_table(version: str, gains: str) -> PaperTable:
    return PaperTable(
        f"Mean accuracy in three SNR bands on RadioML2016.{version}",
        f"rml{version}",
        _SNR_BAND_METRICS,
        dict.fromkeys(_TABLE_3.published, (None, None, None)),
        f"The paper prints only TCN-GRU's gains over MCLDNN in these bands: {gains} points.",
    )


def _create_sweep(title: str, **options: tuple[int | float | str, ...]) -> Sweep:
    return Sweep(title, "rml10a", "tcn_gru", options, group="tcn_gru_search")


PAPER = Paper(
    "tcn_gru",
    "Robust Automatic Modulation Classification via a Lightweight Temporal Hybrid Neural Network",
    models=tuple(_TABLE_3.published),
    tables=(
        _TABLE_3,
        _TABLE_4,
        _create_snr_band_table("10a", "0.244, 0.753 and 0.192"),
        _create_snr_band_table("10b", "1.276, 1.939 and 0.052"),
        _TABLE_5,
        _TABLE_6,
    ),
    sweeps=(
        _create_sweep("TCN blocks and GRU layers", blocks=(1, 2, 3, 4, 5), gru_layers=(1, 2, 3)),
        _create_sweep("TCN and GRU widths", tcn_width=(32, 64, 128), gru_width=(32, 64, 128)),
        _create_sweep("TCN kernel", kernel=(3, 4, 5, 6, 7, 8, 9)),
    ),
)
