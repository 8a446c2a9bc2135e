"""Exact rewrites of convolutions that are followed by frozen batch norm. They change only the rounding.

- Batch norm's scale and shift are folded into the convolution, at each pass, so that all three still get gradients.
- Parallel 1 × 1 convolutions of one input run as one, and before their average pool, which then has fewer channels.
- A ReLU runs after its max pool, on fewer values.
- On a small feature map, the taps of a kernel that only ever meet padding are left out.

The network keeps its own layers and parameters. Only a CPU gains: on a GPU these would be more kernel launches.
"""

import logging
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

log = logging.getLogger("longtail.training")

# Tracing fixes what Python decides, such as a random choice, so a user's own `forward` is never traced.
TRACED_PACKAGES = ("timm.", "torch.", "torchvision.", "transformers.", "trainables.backbones.cifar_resnet")
# Folding costs a pass over the weights, and saves one over the outputs of about this many images.
USUAL_BATCH = 32

Forwards = dict[str, Callable[..., Any]]
# An average pool's arguments, after its input
Pool = tuple[tuple[Any, ...], dict[str, Any]]

_tracing = threading.Lock()
_known: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], Forwards]] = WeakKeyDictionary()


@contextmanager
def folded_batch_norm(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a network run in its rewritten form for a while, as far as its present modes and hooks allow."""
    modules = dict(network.named_modules()) if device.type == "cpu" else {}
    forwards: Forwards = {}
    if any(map(_is_frozen_norm, modules.values())):
        state = tuple((type(each), each.training, _is_customised(each)) for each in modules.values())
        with _tracing:
            known = _known.setdefault(network, {})
            forwards = known[state] if state in known else known.setdefault(state, _rewrite(network))
    for name, forward in forwards.items():
        vars(modules[name])["forward"] = MethodType(forward, modules[name])
    try:
        yield
    finally:
        for name in forwards:
            del vars(modules[name])["forward"]


# The arithmetic


def _convolve(
    inputs: Tensor, convs: Sequence[nn.Conv2d], norms: Sequence[Any], pools: Sequence[Pool | None]
) -> list[Tensor]:
    """Give `norm(conv(pool(inputs)))` for each of some layers. Several, or one with a pool, are all 1 × 1."""
    first = convs[0]
    taps, padding = _taps_that_meet_pixels(first, inputs.shape[2:])
    weights = [conv.weight if taps is None else conv.weight[..., taps[0], taps[1]] for conv in convs]
    positions = inputs.shape[2] * inputs.shape[3] / (first.stride[0] * first.stride[1])
    is_folded = USUAL_BATCH * positions > weights[0][0].numel()
    shifts = []
    if is_folded:
        scales = [norm.weight * torch.rsqrt(norm.running_var + norm.eps) for norm in norms]
        shifts = [norm.bias - norm.running_mean * scale for norm, scale in zip(norms, scales, strict=True)]
        weights = [weight * scale[:, None, None, None] for weight, scale in zip(weights, scales, strict=True)]
    # A pool pads with zeros, so its shift must come after it.
    biases = [torch.zeros_like(shift) if pool else shift for shift, pool in zip(shifts, pools, strict=False)]
    bias = _join(biases) if biases else None
    if (weights[0].shape[2:], first.stride, tuple(padding), first.groups) == ((1, 1), (1, 1), (0, 0), 1):
        # oneDNN's convolution copies its weights into another layout, which takes most of the time on a small map.
        pixels = inputs.permute(0, 2, 3, 1)
        # As matrices, since `cat` and `linear` take slow paths for 4-dimensional tensors with sides of 1.
        rows = functional.linear(pixels.flatten(0, 2), _join([each.flatten(1) for each in weights]), bias)
        joined = rows.unflatten(0, pixels.shape[:3]).permute(0, 3, 1, 2)
    else:
        joined = functional.conv2d(
            inputs, _join(weights), bias, first.stride, padding, first.dilation, first.groups
        )
    parts = joined.split([conv.out_channels for conv in convs], dim=1) if len(convs) > 1 else [joined]
    outputs = []
    for number, (part, norm, pool) in enumerate(zip(parts, norms, pools, strict=True)):
        if len(convs) > 1:  # an activation may work in place
            part = part.clone(memory_format=torch.channels_last)
        if pool:
            part = functional.avg_pool2d(part, *pool[0], **pool[1])
        if not is_folded:
            part = functional.batch_norm(
                part, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
            )
        elif pool:
            part = part + shifts[number].to(part.dtype)[:, None, None]
        outputs.append(part)
    return outputs


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _taps_that_meet_pixels(conv: Any, size: Sequence[int]) -> tuple[list[slice] | None, Sequence[int]]:
    """Give the rows and columns of a kernel that matter, unless all do, and the padding that goes with them."""
    if conv.stride != (1, 1) or conv.dilation != (1, 1):
        return None, conv.padding
    unused = [
        max(0, pad - side + 1) if kernel == 2 * pad + 1 else 0
        for kernel, pad, side in zip(conv.kernel_size, conv.padding, size, strict=True)
    ]
    taps = [slice(cut, kernel - cut) for cut, kernel in zip(unused, conv.kernel_size, strict=True)]
    return taps if any(unused) else None, [pad - cut for pad, cut in zip(conv.padding, unused, strict=True)]


# Finding where it applies


def _is_customised(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(hooks or module._backward_pre_hooks) or "forward" in vars(module)


def _is_frozen_norm(module: nn.Module) -> bool:
    if not isinstance(module, nn.BatchNorm2d) or module.training or _is_customised(module):
        return False
    is_plain = type(module) is nn.BatchNorm2d or _is_timms_norm_with_activation(module)
    return is_plain and module.affine and module.running_mean is not None


def _is_timms_norm_with_activation(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("timm.layers.norm_act", "BatchNormAct2d")


def _is_max_pool(module: nn.Module) -> bool:
    return type(module) is nn.MaxPool2d and not module.return_indices and not _is_customised(module)


def _is_relu(module: nn.Module) -> bool:
    return type(module) is nn.ReLU and not _is_customised(module)


def _is_plain_conv(module: nn.Module) -> bool:
    if type(module) is not nn.Conv2d or _is_customised(module):
        return False
    return module.bias is None and module.padding_mode == "zeros" and not isinstance(module.padding, str)


def _is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _holds_frozen_norm(module: nn.Module) -> bool:
    return any(_is_frozen_norm(inner) for inner in module.modules() if inner is not module)


def _is_traced(module: nn.Module) -> bool:
    return type(module).__module__.startswith(TRACED_PACKAGES) and _holds_frozen_norm(module)


class _Tracer(fx.Tracer):
    """Opens only the modules that hold frozen batch norm. It patches all modules, so it lets other threads' pass."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return _is_customised(module) or not _is_traced(module)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, name: str, value: Any, known: Any) -> Any:
        return super().getattr(name, value, known) if threading.get_ident() == self._thread else value


def _rewrite(module: nn.Module, path: str = "") -> Forwards:
    """Give a new `forward` for each of the outermost modules that can be traced, by its name."""
    forwards: Forwards = {}
    unopened = [name for name, _ in module.named_children()]
    if _is_traced(module) and "forward" not in vars(module):
        try:
            graph = _Tracer().trace(module)
        except Exception as error:  # a `forward` that looks at its input's values or shape
            log.debug("%s cannot be traced: %s", type(module).__name__, error)
        else:
            unopened = list(dict.fromkeys(str(node.target) for node in graph.find_nodes(op="call_module")))
            _replace_layers(graph, module)
            forwards[path] = _as_function(graph)
    for name in unopened:
        if _holds_frozen_norm(inner := module.get_submodule(name)):
            forwards |= _rewrite(inner, f"{path}.{name}".lstrip("."))
    return forwards


def _as_function(graph: fx.Graph) -> Callable[..., Any]:
    """Unlike a `GraphModule`, this looks each layer up in the real module, whatever has moved or replaced it."""
    code = graph.python_code(root_module="self")
    names = dict(code.globals)
    exec(code.src, names)
    forward: Callable[..., Any] = names["forward"]
    return forward


def _replace_layers(graph: fx.Graph, root: nn.Module) -> None:
    def is_call_of(node: Any, is_wanted: Callable[[nn.Module], bool]) -> bool:
        is_call = isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1
        return is_call and is_wanted(root.get_submodule(node.target))

    # By their input, and for one that cannot be joined with others, by itself too
    groups: dict[tuple[Any, ...], list[tuple[Any, Any, Any]]] = defaultdict(list)
    for norm in graph.nodes:
        if is_call_of(norm, _is_frozen_norm) and is_call_of(conv := norm.args[0], _is_plain_conv):
            if len(conv.users) > 1:
                continue
            source, is_pointwise = conv.args[0], is_call_of(conv, _is_pointwise)
            is_pooled = is_pointwise and source.target is functional.avg_pool2d and len(source.users) == 1
            pool = source if is_pooled and len(source.all_input_nodes) == 1 else None
            source = pool.all_input_nodes[0] if pool else source
            groups[source, None if is_pointwise else conv].append((pool, conv, norm))

    for layers in groups.values():
        pool_nodes, convs, norms = zip(*layers, strict=True)
        first = min(node for node in pool_nodes + convs if node)
        with graph.inserting_before(first):
            pools = [pool and (pool.args[1:], dict(pool.kwargs)) for pool in pool_nodes]
            modules = [
                [graph.create_node("get_attr", node.target) for node in each] for each in (convs, norms)
            ]
            outputs = graph.call_function(_convolve, (first.args[0], *modules, pools))
        for number, (pool, conv, norm) in enumerate(layers):
            with graph.inserting_before(norm):
                output = graph.call_function(operator.getitem, (outputs, number))
                if is_call_of(norm, _is_timms_norm_with_activation):
                    for part in ("drop", "act"):
                        output = graph.create_node("call_module", f"{norm.target}.{part}", (output,))
            norm.replace_all_uses_with(output)
            for node in filter(None, (norm, conv, pool)):
                graph.erase_node(node)

    for pool in graph.nodes:
        follows_relu = is_call_of(pool, _is_max_pool) and is_call_of(relu := pool.args[0], _is_relu)
        if follows_relu and len(relu.users) == len(relu.args[0].users) == 1:
            pool.target, relu.target = relu.target, pool.target
