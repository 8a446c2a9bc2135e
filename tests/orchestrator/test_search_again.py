"""Searches that really train: halving, and what a search keeps when it is run again in another form."""

import math
import re

import pandas as pd
import pytest

import orchestrator
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.scheduler import Scheduler
from storage.workspace.records import HistoryRow
from tests.orchestrator.finished import finish_trial, planned
from tests.orchestrator.test_reuse import DATASET, assert_as_from_scratch
from trainables.finetune.loop import TrainingLoop

pytestmark = pytest.mark.usefixtures("one_thread")

RATE = {"low": 0.0003, "high": 0.3, "log": True}
LOSS = """import torch

class Top(torch.nn.Module):
    def __init__(self, counts, k):
        super().__init__()
        self.k = k

    def forward(self, scores, targets):
        losses = torch.nn.functional.cross_entropy(scores, targets, reduction="none")
        return losses.topk(min(self.k, len(targets)))[0].mean()
"""


def search(trials=5, rate=RATE, max_epochs=5, **keys):
    training = {"max_epochs": max_epochs, "patience": None}
    return {"s": {"training": training, "search": {"trials": trials, "space": {"training.lr": rate}, **keys}}}


def candidates_in(workspace):
    return pd.read_csv(workspace / "report/searches.csv")


def proposed(file):
    """Give a search's candidates, when all score alike."""
    state = planned(file)
    Scheduler(state, Capacity(slots=1, cpus=1, most_workers=1), lambda event: None).hand_over()
    return state.candidates()


def test_halving_is_the_same_whatever_order_its_candidates_finish_in(study):
    def run_search(slots, which_ends):
        file = study(search(12, max_epochs=20), workspace=f"runs/{slots}{which_ends}")
        state = planned(file)
        scheduler = Scheduler(state, Capacity(slots=slots, cpus=1, most_workers=slots), lambda event: None)
        running, lengths = [], {}
        while running := running + list(iter(scheduler.next_job, None)):
            job = running.pop(which_ends)
            rate, epochs = job.folder.spec().training.lr, job.stop.rung or 20
            curve = [(90 - 10 * math.log10(rate / 0.004) ** 2) * (1 - 0.5**at) for at in range(1, epochs + 1)]
            job.folder.write_history(
                [HistoryRow(epoch=at, val_accuracy=each) for at, each in enumerate(curve, 1)]
            )
            outcome = "pruned" if job.stop.rung else "complete"
            finish_trial(job.folder, curve[-1], outcome, epochs=epochs, search=job.stop.search)
            lengths[rate] = epochs
            scheduler.job_ended(job.folder.id)
        return lengths, state.cells()[0].searched["training.lr"]

    lengths, winner = run_search(slots=1, which_ends=0)
    assert sorted(lengths.values()) == [2] * 4 + [4] * 4 + [8] * 2 + [20] * 2
    assert winner == min(lengths, key=lambda rate: abs(math.log(rate / 0.004)))
    assert run_search(slots=3, which_ends=0) == run_search(slots=8, which_ends=-1) == (lengths, winner)


def test_halving_computes_no_epoch_twice_and_kills_change_nothing(
    study, run_here, epochs, tmp_path, monkeypatch
):
    file = study(search(), dataset=DATASET)
    outcome = run_here(file)
    calm = candidates_in(tmp_path / "runs/study")
    assert sorted(calm["epochs"]) == [2, 2, 2, 5, 5]
    assert dict(epochs) == dict(zip(calm["trial"], calm["epochs"], strict=True))
    assert set(calm["reason"]) == {"Not among the best 2 after epoch 2", "Ran all its 5 epochs"}
    assert "The searches ran 16 epochs in all, and pruning saved about 9 more, or 36%." in outcome.caveats
    (winner,) = calm["trial"][calm["chosen"]]
    resumed = planned(file).workspace.trial(winner)
    assert_as_from_scratch(resumed, tmp_path / "scratch")
    assert resumed.result().timings.seconds > resumed.result().timings.train_seconds

    train_epoch, calls = TrainingLoop.train_epoch, iter(range(1, 1000))

    def dying(loop, *arguments):
        if next(calls) % 5 == 0:
            raise KeyboardInterrupt
        return train_epoch(loop, *arguments)

    monkeypatch.setattr(TrainingLoop, "train_epoch", dying)
    file, kills = study(search(), dataset=DATASET, workspace="killed"), 0
    while True:
        try:
            run_here(file)
            break
        except KeyboardInterrupt:
            kills += 1
    assert kills >= 3
    pd.testing.assert_frame_equal(candidates_in(tmp_path / "killed"), calm)


def test_a_search_keeps_its_candidates_when_it_is_widened_or_lengthened(study, run_here, epochs, tmp_path):
    def run(**keys):
        before = epochs.total()
        run_here(study(search(**keys), dataset=DATASET))
        return candidates_in(tmp_path / "runs/study"), epochs.total() - before

    first, _ = run()
    wider = RATE | {"high": 0.5}
    same, cost = run(rate=wider)
    assert (list(same["trial"]), cost) == (list(first["trial"]), 0)
    more, cost = run(rate=wider, trials=6)
    assert list(more["trial"][:5]) == list(first["trial"])
    assert cost == more["epochs"].sum() - first["epochs"].sum() <= 5
    longer, cost = run(rate=wider, trials=6, max_epochs=7)
    assert list(longer["training.lr"]) == list(more["training.lr"])
    assert (cost, longer["chosen"].sum()) == (longer["epochs"].sum() - more["epochs"].sum(), 1)
    assert 0 < cost <= 6


def test_a_search_counts_the_finished_trials_that_lie_in_its_space(study, run_here, epochs, tmp_path):
    grid = {"training": {"max_epochs": 2, "patience": None}, "grid": {"training.lr": [0.001, 0.02, 0.9]}}
    run_here(study({"by_hand": grid}, dataset=DATASET))
    run_here(study(search(trials=3, max_epochs=2), dataset=DATASET))
    rates = list(candidates_in(tmp_path / "runs/study")["training.lr"])
    assert (sorted(rates[:2]), epochs.total()) == ([0.001, 0.02], 4 * 2)


def test_a_search_keeps_the_rule_that_it_began_with(study, run_here):
    run_here(study(search(trials=2, max_epochs=1, prune="median"), dataset=DATASET))
    assert [each.rule for each in planned(study(search(), dataset=DATASET)).searches()] == ["median"]
    assert [each.rule for each in planned(study(search(prune="halving"), dataset=DATASET)).searches()] == [
        "halving"
    ]


def test_a_losing_candidate_can_be_exported_and_has_no_test_figure(study, run_here, command, tmp_path):
    file = study(search(), dataset=DATASET)
    run_here(file)
    table = candidates_in(tmp_path / "runs/study")
    for loser in table[~table["chosen"]].groupby("outcome")["trial"].first():
        status, out, err = command("export", file, loser, "-o", tmp_path / loser)
        assert status == 0, err
        assert orchestrator.load_model(tmp_path / loser).classes == ["c0", "c1", "c2", "c3"]
        assert "test" not in out.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("selector", "choices", "key", "values"),
    [
        ("training.loss", ["focal", "cross_entropy"], "training.focal_gamma", {"low": 0.5, "high": 3}),
        ("training.optimizer", ["sgd", "adamw"], "training.nesterov", [True, False]),
    ],
)
def test_a_key_that_another_value_makes_idle_is_left_out(study, selector, choices, key, values):
    file = study({"s": {"search": {"trials": 6, "space": {selector: choices, key: values}}}})
    found = [cell.searched for cell in proposed(file)]
    assert {(each[selector], key in each) for each in found} == {(choices[0], True), (choices[1], False)}
    assert sum(each[selector] == choices[1] for each in found) == 1


def test_a_key_that_is_idle_in_every_candidate_is_refused(study, command):
    status, _, err = command("plan", study({"s": {"search": {"space": {"training.focal_gamma": [1, 3]}}}}))
    assert (status, "focal_gamma" in err) == (2, True)


def test_each_variant_has_a_range_of_its_own(study):
    ranges = {"sgd": (0.01, 1), "adamw": (0.00001, 0.001)}
    variants = {
        name: {
            "training.optimizer": name,
            "search": {"space": {"training.lr": {"low": low, "high": high, "log": True}}},
        }
        for name, (low, high) in ranges.items()
    }
    file = study({"s": {"search": {"trials": 8, "space": {"variant": list(ranges)}}}}, variants=variants)
    trainings = [cell.trial.spec.training for cell in proposed(file)]
    assert (len(trainings), {each.optimizer for each in trainings}) == (8, set(ranges))
    assert all(ranges[each.optimizer][0] <= each.lr <= ranges[each.optimizer][1] for each in trainings)


@pytest.mark.parametrize(("low", "kind"), [(2, int), (2.0, float)])
def test_two_whole_bounds_give_a_users_argument_whole_numbers(study, tmp_path, low, kind):
    (tmp_path / "top.py").write_text(LOSS if kind is int else LOSS.replace("self.k = k", "self.k = int(k)"))
    space = {"training.loss.args.k": {"low": low, "high": 8}}
    file = study(
        {"s": {"training": {"loss": {"use": "top.py:Top"}}, "search": {"trials": 4, "space": space}}}
    )
    assert [type(cell.trial.spec.training.loss.args["k"]) for cell in proposed(file)] == [kind] * 4


def test_importances_name_the_key_that_matters(study):
    from orchestrator.analysis.results.importances import importances

    space = {"training.lr": RATE, "training.weight_decay": {"low": 0, "high": 0.1}}
    state = planned(study({"s": {"search": {"trials": 10, "space": space, "prune": False}}}))
    for job in Scheduler(state, Capacity(slots=1, cpus=1, most_workers=1), lambda event: None).hand_over():
        finish_trial(job.folder, 50 + 10 * math.log10(job.folder.spec().training.lr))
    shares = importances(planned(state.plan.study.folder + "/study.yaml").searches()[0])
    assert shares["training.lr"] > 90
    assert sum(shares.values()) == pytest.approx(100)


def test_progress_counts_each_candidate_once_and_a_wider_search_is_named(study, command):
    _, _, err = command("run", study(search(), dataset=DATASET), "--in-process")
    counts = re.findall(r"\[(\d+)/(\d+)\]", err)
    assert {total for _, total in counts} <= {"5", "6"}  # until it has a winner, its cell counts too
    assert counts[-1] == ("5", "5")
    assert err.count(": pruned") == 3
    _, out, _ = command("plan", study(search(trials=7), dataset=DATASET))
    assert "Changed since the last run: search.trials from 5 to 7." in out
