"""Find a model whose random weights were drawn before any seed was set."""

from __future__ import annotations

import gc
from collections.abc import Iterator

import torch
from torch import nn

from lightning_qdaq.callbacks.base import is_named
from lightning_qdaq.private.pytorch import times_changed

_Fingerprint = tuple[tuple[int, ...], tuple[float, ...]]
_VALUES = 4


class UnseededWeights:
    """The parameters that exist when it is made, if the process has had no seed until then.

    They are known by their first values, so also in a rank that ``ddp_spawn`` sends the model to.
    Whether the generators have moved says too little: a data split moves them without a model.
    """

    def __init__(self) -> None:
        self._changes: dict[_Fingerprint, int] = {}
        if torch.initial_seed() < 2**32:  # Left alone, PyTorch draws 64 bits, which nobody types.
            return
        for each in gc.get_objects():
            if type(each) is nn.Parameter and _is_readable(each):
                # The memory of a tensor that was read from a file cannot be resized.
                if not each.untyped_storage().resizable():
                    continue
                fingerprint, count = _fingerprint(each), times_changed(each)
                # Of a model and its copy, the one that was loaded into or initialised counts.
                self._changes[fingerprint] = max(count, self._changes.get(fingerprint, 0))

    def are_in(self, model: nn.Module) -> bool:
        """Whether ``model`` learns some of them, and they were drawn at random and not loaded.

        Nothing records where weights come from, but PyTorch counts the changes to each. One of its
        layers changes its weights once as it initialises them, and loading changes them again.
        """
        found = list(self._found_in(model))
        if all(_is_constant(weights) for _, weights, _ in found):
            return False
        in_layers = [count for layer, _, count in found if hasattr(layer, "reset_parameters")]
        if 1 in in_layers:
            return True
        if 0 in in_layers:  # The layers were given other parameters.
            return False
        if any(count == 0 for _, _, count in found):
            return True
        # All were changed again. An initialisation zeroes the biases, and training does not.
        biases = [each for layer, each, _ in found if _is_bias(each, layer)]
        return bool(biases) and not any(bias.any() for bias in biases)

    def _found_in(self, model: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter, int]]:
        if not self._changes:
            return
        for layer in model.modules():
            for weights in layer.parameters(recurse=False):
                if weights.requires_grad and _is_readable(weights):
                    count = self._changes.get(_fingerprint(weights))
                    if count is not None:
                        yield layer, weights, count


def _is_readable(weights: nn.Parameter) -> bool:
    is_plain = type(weights) is nn.Parameter and weights.layout == torch.strided
    return is_plain and weights.is_floating_point() and not weights.is_meta


def _fingerprint(weights: nn.Parameter) -> _Fingerprint:
    return tuple(weights.shape), tuple(weights.detach().flatten()[:_VALUES].float().tolist())


def _is_constant(weights: nn.Parameter) -> bool:
    values = set(_fingerprint(weights)[1])
    # A number that someone has typed, such as 0.5, has few digits.
    return all(float(f"{value:.4g}") == float(f"{value:.7g}") for value in values)


def _is_bias(weights: nn.Parameter, layer: nn.Module) -> bool:
    return is_named(layer, "Linear", "_ConvNd") and weights is layer.bias
