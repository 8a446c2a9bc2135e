"""Where batch norm's statistics come from, other than from the batches that training happens to draw."""

import itertools

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import MicroBatchDataset, load_micro_batches
from trainables.data.order import Draw, worker_orders
from trainables.worker import Worker

# The statistics of a few thousand images are as good as those of all (Wu and Johnson 2021).
MOST_MICRO_BATCHES = 100


def layers_with_statistics(network: nn.Module) -> list[nn.Module]:
    """List the batch-norm layers that have seen images. A new layer has no statistics that could be frozen."""
    return [
        layer
        for layer in network.modules()
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None and layer.running_mean.any()
    ]


def recompute_statistics(network: nn.Module, dataset: MicroBatchDataset, draw: Draw, worker: Worker) -> None:
    """Replace the running statistics by their plain average over the epoch's first crops, at the present weights."""
    spec = dataset.spec
    all_orders = worker_orders(draw._replace(partners=draw.rows[:0]), spec.training)
    first, *others = itertools.islice(all_orders, MOST_MICRO_BATCHES)
    # Each micro-batch counts the same, so a short one at the end is left out.
    orders = [first, *(order for order in others if len(order.rows) >= len(first.rows))]
    colour = ColourTransform(spec.model.mean, spec.model.std).to(worker.device)
    inputs = (
        colour(micro_batch.pixels.to(worker.device), micro_batch.jitter.to(worker.device))
        for micro_batch in load_micro_batches(dataset, orders, worker)
    )
    update_bn(inputs, network)
