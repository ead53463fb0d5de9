from torch import nn

from lightning_qdaq import count_params, find_layers, find_named_layers, find_param_by_name


def tied_model():
    shared = nn.Linear(2, 2)
    return nn.Sequential(shared, nn.Sequential(nn.Linear(2, 3), nn.ReLU(), shared))


def test_shared_parameters_count_once_and_frozen_ones_not_at_all():
    model = tied_model()
    assert count_params(model) == 6 + 9
    model[0].bias.requires_grad_(False)
    assert count_params(model) == 4 + 9
    assert count_params(nn.ReLU()) == 0


def test_layers_come_once_each_children_before_parents():
    model = tied_model()
    assert [name for name, _ in find_named_layers(model, nn.Module)] == ["0", "1.0", "1.1", "1", ""]
    assert list(find_layers(model, nn.Sequential)) == [model[1], model]
    assert list(find_layers(model, (nn.ReLU, nn.Conv2d))) == [model[1][1]]


def test_names_lead_back_to_their_layers_and_take_a_prefix():
    model = tied_model()
    assert all(model.get_submodule(name) is m for name, m in find_named_layers(model, nn.Module))
    for prefix in ("net", "net."):
        assert list(dict(find_named_layers(model, nn.Sequential, prefix))) == ["net.1", "net"]


def test_a_parameter_is_found_by_any_of_its_names():
    model = tied_model()
    assert find_param_by_name(model, "0.weight") is model[0].weight
    assert find_param_by_name(model, "1.2.weight") is model[0].weight
    assert find_param_by_name(model, "0") is None
    assert find_param_by_name(nn.BatchNorm1d(2), "running_mean") is None
