"""A fine-tune that is paused or killed within an epoch ends as one that was left alone."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from search_spaces.config.settings import Dataset
from search_spaces.config.training import ClassifierStage, Mix, OwnClass
from search_spaces.reuse import Overlap, Sharing
from storage.workspace.checkpoints import load_checkpoint
from tests.support import CPU, TINY, trial
from tests.two_processes import run_all_on_two, run_on_two
from trainables.finetune.step import Stepper
from trainables.trial import run_trial
from trainables.worker import Worker

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SKEWED = Dataset(shape="head_tail", classes=4, head_classes=2, head_images=10, tail_images=3)
# Its draw depends on the losses so far, and changes its own state.
HARD_CLASSES = """import torch
class HardClasses:
    def __init__(self, counts):
        self.difficulty = torch.ones(len(counts))
        self.draws = 0
    def sample(self, targets, epoch, generator):
        self.draws += 1
        return torch.multinomial(self.difficulty[targets], len(targets) + self.draws, True, generator=generator)
    def loss(self, scores, targets, features, epoch):
        losses = torch.nn.functional.cross_entropy(scores, targets, reduction="none")
        self.difficulty = self.difficulty.index_add(0, targets, losses.detach() ** 3)
        return losses
"""
RECIPES = {
    "dropout": {"model": replace(TINY, args={"drop_rate": 0.3}), "piece_size": 4, "optimizer": "sgd"},
    "ema and mixing": {"ema": 0.9, "mix": Mix(kind="cmo"), "sampling": "uniform", "clip_norm": 1.0},
    "classifier stage": {
        "classifier_stage": ClassifierStage(kind="lws", epochs=2),
        "batch_norm": "recomputed",
    },
    "own state": {"recipe": OwnClass(use="hard.py:HardClasses"), "sources": {"recipe": HARD_CLASSES}},
}


def two_copies(tmp_path, images, name, **options):
    options |= {"dataset": SKEWED, "patience": None} | RECIPES[name]
    return (trial(tmp_path / place, images, **options) for place in "ab")


def assert_same(resumed, alone):
    assert resumed.history() == alone.history()
    assert np.array_equal(resumed.scores()["test"], alone.scores()["test"])


@pytest.mark.parametrize("name", RECIPES)
def test_a_pause_after_every_update_changes_nothing(tmp_path, images, name):
    alone, resumed = two_copies(tmp_path, images, name)
    run_trial(alone, CPU)
    positions = []
    while resumed.result() is None:
        asked = itertools.count()
        run_trial(resumed, replace(CPU, is_asked_to_pause=lambda asked=asked: next(asked) > 0))
        if checkpoint := load_checkpoint(resumed.checkpoint):
            positions.append((len(checkpoint["progress"]["history"]), checkpoint["progress"]["updates"]))
    assert positions[:5] == [(0, 1), (0, 2), (0, 3), (1, 0), (1, 1)]
    assert_same(resumed, alone)


def test_the_clock_writes_checkpoints_within_an_epoch_for_a_kill(tmp_path, images, monkeypatch):
    alone, killed = two_copies(tmp_path, images, "ema and mixing")
    run_trial(alone, CPU)
    updates = itertools.count(1)
    update = Stepper.update

    def dying(*arguments):
        if next(updates) % 3 == 0:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(Stepper, "update", dying)
    monkeypatch.setattr(Worker, "loader_processes", 1)
    monkeypatch.setattr("trainables.finetune.resume.CHECKPOINT_SECONDS", 0)
    for _ in range(12):  # no attempt lasts for an epoch, which has four updates
        with pytest.raises(KeyboardInterrupt):
            run_trial(killed, CPU)
            raise KeyboardInterrupt
        if killed.result():
            break
    assert_same(killed, alone)


@pytest.mark.slow
def test_two_workers_pause_together_when_one_is_asked_to(tmp_path, images):
    alone, resumed = two_copies(tmp_path, images, "own state", piece_size=4)
    run_on_two(alone, tmp_path / "a")
    run_on_two(resumed, tmp_path / "b", last_epochs=[None] * 20, pauses=True)
    assert (tmp_path / "b/paused-within-an-epoch").exists()
    assert_same(resumed, alone)


@pytest.mark.slow
def test_two_workers_continue_a_finished_trial_exactly(tmp_path, images):
    shorter, _ = two_copies(tmp_path, images, "own state", piece_size=4, max_epochs=2)
    continued, alone = two_copies(tmp_path, images, "own state", piece_size=4, max_epochs=4)
    sharing = Sharing(source=Overlap(trial=shorter.id, epochs=2))
    run_all_on_two([(shorter, None), (continued, sharing), (alone, None)], tmp_path)
    assert continued.result().reused_epochs == 2
    assert_same(continued, alone)
