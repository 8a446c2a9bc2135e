"""Temperature scaling: the one number that turns a classifier's scores into honest probabilities."""

import numpy as np
import torch

LOG_TEMPERATURE_LIMIT = 7.0


def fit_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    """Find the divisor of the scores that minimises cross-entropy (Guo et al. 2017).

    As in Platt's scaling, the targets leave room for one mistake in n + 2: a validation set without a mistake
    would otherwise drive every probability to 1.
    """
    logits = torch.from_numpy(scores)
    true_columns = torch.from_numpy(targets)[:, None]
    true_scores = logits.gather(1, true_columns)[:, 0]
    best_wrong_scores = logits.scatter(1, true_columns, -torch.inf).max(dim=1).values
    doubt = 1 / (len(targets) + 2)
    wanted_score = ((1 - doubt) * true_scores + doubt * best_wrong_scores).mean()
    # The loss is least where the expected score equals the wanted one, which bisection finds.
    low = -LOG_TEMPERATURE_LIMIT
    high = LOG_TEMPERATURE_LIMIT
    for _ in range(30):
        middle = (low + high) / 2
        expected_score = ((logits / np.exp(middle)).softmax(dim=1) * logits).sum(dim=1).mean()
        if expected_score > wanted_score:
            low = middle
        else:
            high = middle
    return float(np.exp(middle))
