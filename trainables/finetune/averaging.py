"""An exponential moving average of a network's weights: `training.ema`."""

import torch
from torch import Tensor


class MovingAverage:
    """Averages some tensors of a network, which it keeps referring to."""

    def __init__(self, tensors: list[Tensor], decay: float) -> None:
        self._tensors = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self._decay = decay
        self.averages = [tensor.clone() for tensor in self._tensors]
        self.updates = 0

    def update(self) -> None:
        self.updates += 1
        # As in TensorFlow, the first updates count for more, or a short trial would keep its starting weights.
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self.averages, self._tensors, 1 - decay)

    def put_into_network(self) -> None:
        torch._foreach_copy_(self._tensors, self.averages)
