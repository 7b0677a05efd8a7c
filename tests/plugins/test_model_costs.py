import pytest

from amcbench.inference.cost import count_cost
from amcbench.models.resolve import resolve_model
from amcbench.plugin.registry import get_registry
from fvcore_reference import count_reference_macs

# Parameters for 11 and for 10 classes, and MACs for 11, on frames of 128 samples.
EXPECTED_COUNTS = {
    "cgdnet": (124_933, 124_676, 10_934_416),
    "cldnn": (517_643, 517_514, 61_479_808),
    "cldnn_west": (164_433, 164_176, 15_135_616),
    "cnn1d_pf": (174_923, 174_794, 13_161_088),
    "cnn2": (1_592_383, 1_592_126, 6_494_016),
    "cnn4": (858_123, 857_994, 78_775_680),
    "dae": (1_063_659, 1_063_642, 1_607_344),
    "dae_td": (14_989, 14_972, 1_607_344),
    "densenet": (3_282_603, 3_282_474, 171_312_512),
    "gru2": (151_179, 151_050, 18_974_080),
    "gru2_h64": (38_731, 38_666, 4_768_448),
    "gru2_h64_wop": (38_731, 38_666, 4_768_448),
    "ic_amcnet": (1_264_011, 1_263_882, 14_812_544),
    "lstm2": (201_099, 200_970, 25_298_304),
    "mcldnn": (406_199, 406_070, 48_589_568),
    "mcnet": (121_611, 121_226, 1_408_128),
    "pet_cgdnn": (71_871, 71_742, 8_117_723),
    "resnet": (3_098_283, 3_098_154, 124_126_592),
    "tcgdnn": (489_317, 489_188, 62_502_688),
    "tcgdnn_a": (486_781, 486_652, 62_500_288),
    "tcgdnn_b": (486_781, 486_652, 62_500_288),
    "tcgdnn_c": (489_391, 489_262, 62_517_240),
    "tcgdnn_d": (489_293, 489_164, 62_502_688),
    "tcn4": (203_531, 203_466, 25_821_888),
    "tcn4_wop": (203_660, 203_595, 25_830_080),
    "tcn_gru": (253_451, 253_386, 32_113_344),
    "tcn_gru_wop": (253_451, 253_386, 32_113_344),
    "vt_cnn2": (2_830_427, 2_830_170, 19_126_016),
    # No MACs are published for these: the values are those on which torch and fvcore agree.
    "amc_net": (466_144, 465_631, 46_451_200),
    "awn": (124_043, 123_722, 5_983_680),
    "cumulants": (539, 490, 528),
    "fea_t": (169_867, 169_834, 7_986_528),
    "iqformer": (355_049, 354_984, 44_598_976),
    "mcformer": (72_939, 72_810, 532_480 + 4 * 128 * (12_288 + 2 * 128 * 32) + 17_792),
    "resnet2018": (106_123, 105_994, 3_257_728),
    "vgg2018": (100_811, 100_682, 1_623_424),
    "tldnn": (245_387, 245_354, 7_905_632),
    "ulcnn": (9_287, 9_254, 192_032),
}
# Parameter counts of the authors' variants for 24 classes and 1,024 samples.
LONG_FRAME_PARAMETERS = {"awn": 380_888, "fea_t": 342_168, "iqformer": 422_966, "tldnn": 280_760}
COSTS_ON_2018 = {"resnet2018": (165_144, 25_938_944), "vgg2018": (159_832, 12_864_512)}
RUNNING_STATISTICS_SIZES = {"dae_td": 96, "tcgdnn": 24, "ulcnn": 464}


def count_model_parameters(name, frame_length, num_classes):
    return sum(
        parameter.numel()
        for parameter in resolve_model(name).build(frame_length, num_classes).parameters()
    )


def test_registry_has_no_broken_plugin():
    assert get_registry().load_errors == {}


@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_cost_matches_published_parameters_and_macs(name):
    pipeline = resolve_model(name).build(128, 11)
    cost = count_cost(pipeline)
    assert (cost.parameters, count_model_parameters(name, 128, 10), cost.macs) == EXPECTED_COUNTS[
        name
    ]


@pytest.mark.parametrize("name", get_registry().models.list_names())
def test_cost_matches_fvcore(name):
    pipeline = resolve_model(name).build(128, 11)
    cost = count_cost(pipeline)
    assert cost.macs == count_reference_macs(pipeline.network, pipeline.shape)
    assert all(name == "scout" and operator.startswith("fft_") for operator in cost.uncounted)


@pytest.mark.parametrize("name", LONG_FRAME_PARAMETERS)
def test_parameter_count_matches_long_frame_variants(name):
    assert count_model_parameters(name, 1024, 24) == LONG_FRAME_PARAMETERS[name]


@pytest.mark.parametrize("name", COSTS_ON_2018)
def test_cost_matches_on_radioml_2018(name):
    cost = count_cost(resolve_model(name).build(1024, 24))
    assert (cost.parameters, cost.macs) == COSTS_ON_2018[name]


@pytest.mark.parametrize("name", RUNNING_STATISTICS_SIZES)
def test_running_statistics_account_for_keras_totals(name):
    state = resolve_model(name).build(128, 11).state_dict()
    num_running_values = sum(value.numel() for key, value in state.items() if "running_" in key)
    assert num_running_values == RUNNING_STATISTICS_SIZES[name]
