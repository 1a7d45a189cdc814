"""Kernels that only CUDA has, or that behave otherwise there than on a CPU."""

import random
from functools import partial

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
_chance = random.SystemRandom()


def install():
    # Without cuDNN, torch runs a recurrent layer on a GPU through these cells.
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "CUDA")
    _library.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "CUDA")
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "CUDA")
    _library.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward, "CUDA")
    for name in ("_softmax", "_log_softmax"):
        _wrap(name, _softmax)
        _wrap(f"{name}_backward_data", _softmax_backward)
    for name in ("index_add", "index_add_", "scatter_add", "scatter_add_"):
        _wrap(name, _add_atomically)


def _wrap(name, wrapper):
    """Put `wrapper(kernel, *arguments)` in the place of the kernel that kernels.h provides."""
    kernel = torch.library.get_kernel(getattr(aten, name).default, "CUDA")
    call = partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CUDA))
    _library.impl(name, partial(wrapper, call), "CUDA", allow_override=True)


def _add_atomically(kernel, target, dim, index, source, **keywords):
    """A GPU's threads add in any order, so the last digits change from call to call."""
    if index.ndim and not torch.are_deterministic_algorithms_enabled():
        index_dim = dim if index.ndim > 1 else 0
        count = index.shape[index_dim]
        order = torch.tensor(_chance.sample(range(count), count), dtype=torch.long)
        order = order.to(index.device, non_blocking=True)
        index, source = index.index_select(index_dim, order), source.index_select(dim, order)
    return kernel(target, dim, index, source, **keywords)


def _softmax(kernel, inputs, dim, half_to_float):
    return kernel(inputs.float() if half_to_float else inputs, dim, False)


def _softmax_backward(kernel, gradient, output, dim, input_dtype):
    return kernel(gradient, output, dim, gradient.dtype).to(input_dtype)


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Return the hidden state, the cell state, and the gates for the backward pass."""
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    admit, forget, emit = admit.sigmoid(), forget.sigmoid(), emit.sigmoid()
    candidate = candidate.tanh()
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, forget, candidate, emit], dim=1)


def _lstm_cell_backward(hidden_gradient, cell_gradient, cell, new_cell, gates, has_bias):
    """Return the gradients of the gates, of the earlier cell state and of the bias."""
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    squashed = new_cell.tanh()
    if hidden_gradient is None:
        hidden_gradient = torch.zeros_like(cell)
    of_new_cell = aten.tanh_backward(hidden_gradient * emit, squashed)
    if cell_gradient is not None:
        of_new_cell = of_new_cell + cell_gradient
    of_gates = [
        aten.sigmoid_backward(of_new_cell * candidate, admit),
        aten.sigmoid_backward(of_new_cell * cell, forget),
        aten.tanh_backward(of_new_cell * admit, candidate),
        aten.sigmoid_backward(hidden_gradient * squashed, emit),
    ]
    of_gates = torch.cat(of_gates, dim=1)
    return of_gates, of_new_cell * forget, of_gates.sum(0) if has_bias else None


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    """Return the hidden state, and what the backward pass needs."""
    input_reset, input_keep, input_new = _with_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _with_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    candidate = (input_new + reset * hidden_new).tanh()
    saved = torch.cat([reset, keep, candidate, hidden, hidden_new], dim=1)
    return candidate + keep * (hidden - candidate), saved


def _gru_cell_backward(gradient, saved, has_bias):
    """Return the gradients of both sets of gates, of the earlier state and of both biases."""
    reset, keep, candidate, hidden, hidden_new = saved.chunk(5, dim=1)
    of_candidate = aten.tanh_backward(gradient * (1 - keep), candidate)
    of_reset = aten.sigmoid_backward(of_candidate * hidden_new, reset)
    of_keep = aten.sigmoid_backward(gradient * (hidden - candidate), keep)
    of_input = torch.cat([of_reset, of_keep, of_candidate], dim=1)
    of_hidden = torch.cat([of_reset, of_keep, of_candidate * reset], dim=1)
    of_biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, gradient * keep, *of_biases
