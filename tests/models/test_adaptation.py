"""Adaptation of users' unmodified models: layouts, outputs, arguments and devices."""

import copy
import pickle
from functools import partial
from typing import NamedTuple

import cloudpickle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from amcbench import InputError, api
from amcbench.inference.check import check_model
from amcbench.models.device_check import find_device_mismatch, require_single_device
from amcbench.models.pipeline import make_probe_frames
from amcbench.models.resolve import resolve_model, resolve_models
from amcbench.utils.errors import ContractError
from amcbench.utils.options import format_list, parse_list, parse_literal, split_comma_list
from toys import make_tones

FRAMES = 100 * make_probe_frames(5, 32)
RUN_OPTIONS = {"recipe": "short", "epochs": 1, "figures": False, "timing": False}


class Net(nn.Module):
    """A network whose forward pass is `body(net, x)`."""

    def __init__(self, classes, body, first_layer=None):
        super().__init__()
        self.body, self.first_layer = body, first_layer() if first_layer else nn.Identity()
        self.head = nn.Linear(4, classes)

    def apply_head(self, x):
        return self.head(nn.functional.adaptive_avg_pool1d(x.flatten(1), 4))

    def forward(self, x):
        return self.body(self, x)


def configure_model(body, first_layer=None, **options):
    def net(classes):
        return Net(classes, body, first_layer)

    return resolve_model(partial(net, **options))


def forward_default(net, x):
    return net.apply_head(net.first_layer(x))


def forward_4d_only(net, x):
    if x.dim() != 4:
        raise ValueError("expected a 4-dimensional input")
    return forward_default(net, x)


def forward_recurrent(net, x):
    return net.apply_head(net.first_layer(x)[0])


def forward_channels_last(net, x):
    return forward_default(net, x.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("body", "first_layer", "layout", "expected"),
    [
        (forward_default, partial(nn.Conv2d, 1, 4, (2, 3)), "N, 1, 2, L", FRAMES[:, None]),
        (forward_default, partial(nn.Conv2d, 1, 4, 3, padding=1), "N, 1, 2, L", FRAMES[:, None]),
        (forward_recurrent, partial(nn.LSTM, 2, 4, batch_first=True), "N, L, 2", FRAMES.mT),
        (forward_channels_last, partial(nn.Conv2d, 1, 4, (2, 3)), "N, 2, L, 1", FRAMES[..., None]),
        (
            forward_default,
            partial(nn.Conv2d, 2, 4, (1, 3), padding=1),
            "N, 2, 1, L",
            FRAMES[:, :, None],
        ),
        (
            forward_default,
            partial(nn.Conv2d, 1, 4, (3, 2), padding=1),
            "N, 1, L, 2",
            FRAMES.mT[:, None],
        ),
    ],
)
def test_layout_is_detected_and_reported(body, first_layer, layout, expected):
    pipeline = configure_model(body, first_layer).build(32, 3)
    assert f"input as [{layout}]" in pipeline.build_summary
    assert torch.allclose(pipeline(FRAMES), body(pipeline.network, expected), atol=1e-6)
    assert "head.weight" in pipeline.network.state_dict()


def test_layout_option_resolves_ambiguity():
    with pytest.raises(InputError, match=":layout=N12L or :layout=N2L1"):
        configure_model(forward_4d_only).build(32, 3)
    model = configure_model(forward_4d_only, layout="N2L1")
    assert (model.label, model.changed_options) == ("net:layout=N2L1", {})
    assert "[N, 2, L, 1]" in model.build(32, 3).build_summary


def time_first(classes, input_shape=(128, 2)):
    first_layer = partial(nn.Conv1d, input_shape[1], 4, 5, padding=2)
    return Net(classes, lambda net, x: forward_default(net, x.mT), first_layer)


def image(classes, in_channels):
    return Net(classes, forward_default, partial(nn.Conv2d, in_channels, 4, (2, 3)))


@pytest.mark.parametrize(
    ("builder", "call"),
    [
        (time_first, "time_first(classes=3); input as [N, L, 2]"),
        (image, "image(classes=3, in_channels=1); input as [N, 1, 2, L]"),
    ],
)
def test_arguments_follow_the_layout(builder, call):
    assert resolve_model(builder).build(32, 3).build_summary == call


class Outputs(NamedTuple):
    features: torch.Tensor
    scores: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "expected_note"),
    [
        (lambda y, x: (y, [x.mean()]), "logits from output 0; ignored: output 1.0; to add"),
        (lambda y, x: [x, None, y], "logits from output 2; ignored: output 0"),
        (lambda y, x: {"aux": 2 * y, "logits": y}, "from output logits; ignored: output aux"),
        (lambda y, x: Outputs(x, y), "from output scores; ignored: output features"),
        (lambda y, x: (y.softmax(1), y), "logits from output 1"),
        (lambda y, x: y.softmax(1), "softmax is undone"),
        (lambda y, x: {"p": y.softmax(1)}, "softmax is undone"),
        (lambda y, x: y[:, :, None], ""),
    ],
)
def test_logits_are_found_in_any_output_structure(wrap, expected_note):
    pipeline = configure_model(lambda net, x: wrap(net.apply_head(x), x)).build(32, 3)
    expected = pipeline.network.apply_head(FRAMES).log_softmax(1)
    assert expected_note in pipeline.build_summary
    assert torch.allclose(pipeline(FRAMES).log_softmax(1), expected, atol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: net.apply_head(x) if net.training else net.apply_head(x).softmax(1),
        lambda net, x: (x, net.apply_head(x)) if net.training else net.apply_head(x),
    ],
)
def test_output_structure_may_differ_in_training(body):
    pipeline = configure_model(body).build(32, 3).train()
    assert torch.equal(pipeline(FRAMES), pipeline.network.apply_head(FRAMES))


def test_adapted_network_can_be_copied_and_pickled():
    pipeline = resolve_model(image).build(32, 3)
    for clone in copy.deepcopy(pipeline), pickle.loads(cloudpickle.dumps(pipeline)):
        assert torch.equal(clone(FRAMES), pipeline(FRAMES))
        clone.network.head.bias.data += 1
        assert torch.allclose(clone(FRAMES), pipeline(FRAMES) + 1)


def test_logits_option_selects_a_head():
    def forward_two_heads(net, x):
        return net.apply_head(x), net.apply_head(-x)

    with pytest.raises(InputError, match=":logits=0"):
        configure_model(forward_two_heads).build(32, 3)
    pipeline = configure_model(forward_two_heads, logits=1).build(32, 3)
    assert torch.equal(pipeline(FRAMES), pipeline.network.apply_head(-FRAMES))


@pytest.mark.parametrize(
    ("penalty", "expected_loss"), [(None, None), (1, 12), (0.5, 6), ("[0,2]", 14)]
)
def test_penalty_option_adds_returned_scalars_to_loss(penalty, expected_loss):
    def body(net, x):
        return net.apply_head(x), [torch.tensor(5.0), torch.tensor([7.0])]

    model = configure_model(body, **{"penalty": penalty} if penalty else {})
    assert model.model.extra_loss(model.build(32, 3).network.train(), FRAMES)[1] == expected_loss


@pytest.mark.parametrize("option", [{"penalty": 1}, {"penalty": "much"}, {"layout": "NCHW"}])
def test_adapter_options_reject_invalid_values(option):
    with pytest.raises(InputError):
        configure_model(forward_default, **option).build(32, 3)


SOURCE = """
import sys, torch
from torch import nn
def dense(n, classes): return nn.Sequential(nn.Flatten(), nn.Linear(n, classes))
def needs(depths, num_classes): return nn.Sequential(dense(64, sum(depths)), dense(sum(depths), 3))
def usual(num_classes, depths=(1, 2)): return needs(depths + (1,), num_classes)
def configured(configs): return needs([configs.width], configs["num_classes"])
def optional(cfg=None): return dense(2 * cfg.seq_len, cfg.get("n_classes"))
def eleven(): return dense(64, 11)
class Two(nn.Module):
    def forward(self, x, spectrogram): return x
class OnCuda(nn.Module):
    def forward(self, x): return x + torch.zeros(1).cuda()
class Long(nn.Conv2d):
    def __init__(self): super().__init__(1, 1, 1)
    def forward(self, x):
        x = super().forward(x)
        return x.view(-1, 2048)
class Exits(nn.Linear):
    def __init__(self): super().__init__(64, 3)
    def forward(self, x): return sys.exit(0) if len(x) == 1 else super().forward(x.flatten(1))
"""


@pytest.fixture(autouse=True)
def model_file(workspace):
    (workspace / "my.py").write_text(SOURCE)


@pytest.mark.parametrize(
    "argument",
    ["input_samples", "n_samples=128", "sig_size=None", "L", "max_seq_len=9", "input_size=1024"],
)
def test_frame_length_is_inferred_for_common_parameter_names(workspace, argument):
    name = argument.partition("=")[0]
    builder = f"def make({argument}, num_classes=9): return dense(2 * {name}, num_classes)"
    (workspace / "my.py").write_text(SOURCE + builder)
    assert f"{name}=32" in resolve_model("my.py:make").build(32, 3).build_summary


def test_ambiguous_length_parameter_remains_an_option_in_the_key(workspace):
    (workspace / "my.py").write_text(f"{SOURCE}def make(n_samples=32): return dense(64, 3)")
    assert resolve_model("my.py:make").spec.options == {"n_samples": 32}


@pytest.mark.parametrize("name", ["configured:width=5", "optional"])
def test_settings_object_is_populated_by_name(workspace, name):
    assert resolve_model(f"my.py:{name}").build(32, 3)(FRAMES).shape == (5, 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("needs", r"my.py, line 5: .* needs the argument 'depths'"),
        ("needs:depths=[2,", "not closed"),
        ("needs:depths=[2,f(3)]", "no list of plain values"),
        ("needs:depths=2,3", "in brackets"),
        ("configured", r"my.py, line 7: .* Add :width=VALUE"),
        ("configured:width=2:widht=3", "no option 'widht'"),
        ("eleven", r"my.py, line 9: .* shape is \[3, 11\] .* num_classes"),
        ("Two", r"my.py, line 11: forward\(\) needs spectrogram"),
        ("OnCuda", r"my.py, line 13: .* device=x.device"),
        ("Long", r"my.py, line 18: .* \[3, 1, 2, 32\]"),
    ],
)
def test_build_errors_name_their_cause_and_location(workspace, name, message):
    with pytest.raises((InputError, ContractError), match=message):
        resolve_models(f"my.py:{name}")[0].build(32, 3)


def test_system_exit_is_reported_as_failure(workspace, amcbench):
    sizes = "--classes 3 --length 32"
    assert (
        "line 21: The model calls exit()" in amcbench(f"check my.py:Exits {sizes}", code=1).stdout
    )
    assert "exit()" in amcbench(f"profile --models my.py:Exits {sizes} --frames 1", code=2).output
    (workspace / "my.py").write_text("import sys\nsys.exit(0)")
    assert "line 2" in amcbench("check my.py:Net", code=2).output


def test_profile_rejects_too_many_samples(amcbench):
    command = "profile --models cumulants --length 65536 --frames 1000000"
    assert "--frames 2048 or fewer" in amcbench(command, code=2).output


SCALARS = st.integers() | st.booleans() | st.floats(-9, 9) | st.text("ab_,' 1", max_size=4)


@given(st.lists(st.recursive(SCALARS | st.none(), st.lists, max_leaves=6), max_size=4))
def test_list_option_has_one_canonical_form(values):
    assert parse_list(format_list(values)) == values
    assert parse_literal(repr(values)) == format_list(values)
    assert split_comma_list(f"a:x={format_list(values)}:y=1, b") == [
        f"a:x={format_list(values)}:y=1",
        "b",
    ]


def test_list_options_reach_model_records_and_compare(workspace):
    make_tones(20).save("tones.npz")
    names = ["my.py:needs:depths=[2,3]", "my.py:usual", "my.py:usual:depths=[4,4]"]
    request = "my.py:needs:depths=[2, 3],my.py:usual:depths=[1,2],my.py:usual:depths=(4,4)"
    table = api.run(request, "tones.npz", **RUN_OPTIONS).set_index("model")
    assert table["parameters"].to_dict() == {
        label: 68 * width + 3 for label, width in zip(names, (5, 4, 9), strict=True)
    }
    assert table["accuracy"].isna().to_dict() == {name: name == names[2] for name in names}
    assert names[0] in api.compare("my.py:needs:depths=[2, 3]", "my.py:usual").verdict
    evaluation = api.evaluate(names[0], "tones.npz", impair="gain:db=0")
    assert evaluation["unimpaired"][0] == table["accuracy"][names[0]]


def test_declared_model_accepts_list_option(workspace):
    (workspace / "my.py").write_text(
        f"{SOURCE}from amcbench import Model\n"
        "ours = Model('m', lambda s, c, depths: needs(depths, c), options={'depths': [1, 2]})"
    )
    default, variant = resolve_models("my.py:ours:depths=[1,2],my.py:ours:depths=[4]")
    assert (default.label, variant.label) == ("my.py:ours", "my.py:ours:depths=[4]")
    assert variant.build(32, 3).network[1][1].in_features == 4


DEVICE = torch.device("cpu")
CONSTANT = torch.ones(32)


def forward_through_buffer(net, x):
    buffer = torch.zeros(x.shape)
    buffer[:] = x
    return net.apply_head(buffer.to(x.device))


def forward_packed(net, x):
    rnn, lengths = nn.utils.rnn, torch.full([len(x)], 2)
    return net.apply_head(
        net.first_layer(rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0]
    )


@pytest.mark.parametrize(
    ("body", "has_mismatch"),
    [
        (lambda net, x: net.apply_head(x.to(DEVICE)), True),
        (lambda net, x: net.apply_head(x.type(torch.FloatTensor)), True),
        (lambda net, x: net.apply_head(x * CONSTANT), True),
        (lambda net, x: net.apply_head(x + torch.randn(x.shape) if net.training else x), True),
        (
            lambda net, x: net.apply_head(
                net.first_layer(x, torch.zeros(1, len(x), 4).to(DEVICE))[0]
            ),
            True,
        ),
        (lambda net, x: net.apply_head(x).cpu(), True),
        (lambda net, x: net.apply_head(x * CONSTANT.to(x.device) * CONSTANT.type_as(x)), False),
        (lambda net, x: net.apply_head(x * torch.tensor(2.0))[torch.arange(len(x))], False),
        (lambda net, x: net.apply_head(torch.from_numpy(x.cpu().numpy()).to(x)), False),
        (lambda net, x: net.apply_head(x if x.max() > 0 else -x), False),
        (forward_through_buffer, False),
        (forward_packed, False),
    ],
)
def test_device_mismatch_is_detected_without_gpu(body, has_mismatch):
    pipeline = configure_model(body, partial(nn.GRU, 32, 4, batch_first=True)).build(32, 3)
    problem, _ = find_device_mismatch(pipeline, 32)
    assert (problem or "").startswith("test_adaptation.py, line") == has_mismatch
    assert has_mismatch or not problem


def test_device_mismatch_on_target_device_gives_the_same_hint():
    pipeline = configure_model(lambda net, x: net.apply_head(x * CONSTANT)).build(32, 3).to("meta")
    with pytest.raises(ContractError, match=r"test_adaptation.py, line .* register_buffer"):
        require_single_device(pipeline, 32, torch.device("meta"))


def test_check_shows_the_call_and_only_notes_an_fft():
    model = configure_model(lambda net, x: net.apply_head(torch.fft.fft(x).abs()))
    findings = {finding.check: finding for finding in check_model(model, 2, 32)}
    assert not any(finding.problem for finding in findings.values())
    assert findings["output"].note == "Built as net(classes=2)."
    assert "fft" in findings["operators counted"].note


@pytest.mark.parametrize("returns_auxiliary", [True, False])
def test_check_allows_unused_parameters_only_with_an_ignored_output(returns_auxiliary):
    def body(net, x):
        return (net.apply_head(x), net.first_layer(x)) if returns_auxiliary else net.apply_head(x)

    findings = check_model(configure_model(body, partial(nn.Linear, 32, 5)), 2, 32)
    finding = next(finding for finding in findings if finding.check == "parameters used")
    assert (finding.problem is None) == returns_auxiliary
    assert "first_layer.weight" in (finding.problem or finding.note)


def test_training_logits_come_from_the_eval_mode_head():
    def forward_auxiliary_head(net, x):
        return (net.apply_head(x.flip(2)), net.apply_head(x)) if net.training else net.apply_head(x)

    pipeline = configure_model(forward_auxiliary_head).build(32, 3)
    assert torch.equal(pipeline.train()(FRAMES), pipeline.network.apply_head(FRAMES))


def test_kwargs_builder_receives_num_classes():
    def small(pretrained=False, **kwargs):
        def network(n_classes=1000):
            return Net(n_classes, forward_default)

        return network(**kwargs)

    assert resolve_model(small).build(32, 3)(FRAMES).shape == (5, 3)
