"""TCN-GRU, its ablations and its paper's experiments."""

from functools import partial

from amcbench import Model, Paper, hookimpl
from amcbench_tcn_gru.network import Gru, Tcn, TcnGru
from amcbench_tcn_gru.paper import PAPER

_Options = dict[str, int | float | str]
_TCN_OPTIONS: _Options = {
    "blocks": 4,
    "tcn_width": 64,
    "kernel": 7,
    "norm": "batch",
    "dropout": 0.0,
}
_BAI_BLOCK_OPTIONS: _Options = {"norm": "weight", "dropout": 0.2}
_GRU_OPTIONS: _Options = {"gru_layers": 2, "gru_width": 64}


@hookimpl
def amcbench_models() -> list[Model]:
    variants = [
        (
            "tcn_gru",
            TcnGru,
            True,
            _TCN_OPTIONS | _GRU_OPTIONS,
            "Four TCN blocks, two GRU layers, mean over time",
        ),
        (
            "tcn_gru_wop",
            TcnGru,
            False,
            _TCN_OPTIONS | _GRU_OPTIONS,
            "TCN-GRU without pooling: the last step",
        ),
        ("tcn4", Tcn, True, _TCN_OPTIONS, "TCN-GRU's TCN alone"),
        ("tcn4_wop", Tcn, False, _TCN_OPTIONS, "The TCN without pooling: a learned sum over time"),
        ("gru2_h64", Gru, True, _GRU_OPTIONS, "TCN-GRU's GRU alone"),
        ("gru2_h64_wop", Gru, False, _GRU_OPTIONS, "The GRU without pooling: the last step"),
    ]
    return [
        Model(
            name,
            partial(network_class, pooled=pooled),
            description,
            ("ap",),  # the paper's view, ap_fold, gives lower accuracy: see docs/results.md
            options,
            citation=PAPER.title,
            version="1" if network_class is Gru else "2",
            former_options={} if network_class is Gru else _BAI_BLOCK_OPTIONS,
        )
        for name, network_class, pooled, options, description in variants
    ]


@hookimpl
def amcbench_papers() -> list[Paper]:
    return [PAPER]
