"""The published tables, checked against the models and against the papers' text."""

import pytest

from amcbench.models.resolve import list_model_groups, resolve_model, resolve_models
from amcbench.plugin.registry import get_registry

PAPERS = {paper.name: paper for paper in get_registry().papers.list_components()}


def get_column(paper, title, heading):
    (table,) = (table for table in PAPERS[paper].tables if table.title.startswith(title))
    index = [metric.heading for metric in table.metrics].index(heading)
    return {model: values[index] for model, values in table.published.items()}


@pytest.mark.parametrize("paper", PAPERS.values(), ids=PAPERS)
def test_paper_tables_are_complete_and_use_registered_names(paper):
    assert set(paper.models) <= set(get_registry().models.list_names())
    for table in paper.tables:
        assert table.dataset in get_registry().datasets.list_names()
        assert set(table.published) <= set(paper.models)
        assert {len(values) for values in table.published.values()} == {len(table.metrics)}


@pytest.mark.parametrize(
    ("paper", "title", "num_classes", "excess"),
    [
        ("tcn_gru", "Table 3", 11, {"tcn4": 129, "tcn4_wop": -129}),
        ("tcn_gru", "Table 4", 10, {}),
        ("tcgdnn", "Table 2", 11, {"tcgdnn": 24}),
    ],
)
def test_paper_parameter_counts_match_models_except_noted_cells(paper, title, num_classes, excess):
    for name, published in get_column(paper, title, "Parameters").items():
        num_parameters = sum(
            parameter.numel()
            for parameter in resolve_model(name).build(128, num_classes).parameters()
        )
        assert published - num_parameters == excess.get(name, 0), name


@pytest.mark.parametrize("title", ["Table 2", "Table 3"])
def test_paper_mean_confusion_averages_both_directions(title):
    qam16_as_qam64 = get_column("tcgdnn", title, "QAM16 as QAM64")
    qam64_as_qam16 = get_column("tcgdnn", title, "QAM64 as QAM16")
    means = {name: (qam16_as_qam64[name] + qam64_as_qam16[name]) / 2 for name in qam16_as_qam64}
    assert get_column("tcgdnn", title, "Mean QAM confusion") == pytest.approx(means)


@pytest.mark.parametrize(
    ("title", "model", "classes", "expected"),
    [
        ("Table 5", "tcn_gru", ("AM-DSB", "WBFM"), 0.6675),
        ("Table 5", "resnet", ("AM-DSB", "WBFM"), 0.6995),
        ("Table 6", "tcn_gru", ("QPSK", "8PSK"), 0.8395),
        ("Table 6", "mcldnn", ("AM-DSB", "WBFM"), 0.6645),
    ],
)
def test_paper_per_class_tables_match_means_in_text(title, model, classes, expected):
    values = [get_column("tcn_gru", title, name)[model] for name in classes]
    assert sum(values) / 2 == pytest.approx(expected)


def test_model_groups_have_expected_members():
    sizes = {name: len(members) for name, members in list_model_groups().items()}
    assert (sizes["tcn_gru_paper"], sizes["tcgdnn_paper"]) == (13, 12)
    assert {"cnn2", "mcldnn", "cumulants"} <= set(list_model_groups()["baselines"])
    assert {"iqformer", "ulcnn"} <= set(list_model_groups()["modern"])


def test_tcn_gru_search_parameter_counts_match_formula():
    candidates = resolve_models("tcn_gru_search")
    assert len(candidates) == 15 + 9 + 7 - 2  # The default is a point of all three sweeps.
    for candidate in candidates:
        names = "blocks", "tcn_width", "kernel", "gru_layers", "gru_width"
        num_blocks, tcn_width, kernel_size, num_layers, gru_width = (
            candidate.spec.options[name] for name in names
        )
        tcn_parameters = (
            2 * tcn_width * kernel_size
            + (2 * num_blocks - 1) * tcn_width * tcn_width * kernel_size
            + 4 * num_blocks * tcn_width
            + 3 * tcn_width
        )
        gru_parameters = 3 * gru_width * (tcn_width + gru_width + 2) + (
            num_layers - 1
        ) * 3 * gru_width * (2 * gru_width + 2)
        num_parameters = sum(
            parameter.numel() for parameter in candidate.build(16, 11).parameters()
        )
        assert num_parameters == tcn_parameters + gru_parameters + 11 * (gru_width + 1), (
            candidate.label
        )
