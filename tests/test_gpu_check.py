"""`make gpu`, as far as it can run without one."""

import pytest

from benchmarks.gpu import run_steps
from benchmarks.trials import default_inception
from orchestrator.planning.loading import load_study
from orchestrator.planning.plan import make_plan

pytestmark = pytest.mark.slow


def test_a_step_that_hangs_leaves_the_others_their_time(tmp_path):
    steps = {
        "hangs": (["-c", "print('begun'); import time; time.sleep(3600)"], 597),
        "fails": (["-c", "raise SystemExit('no kernels')"], 0),
        "passes": (["-c", "print('2.1 times')"], 0),
    }
    assert not run_steps(steps, 600, tmp_path / "results.txt")
    lines = [line.partition(" after")[0] for line in (tmp_path / "results.txt").read_text().splitlines()]
    assert [line for line in lines if line[:1].isalnum()] == [
        "begun",
        "hangs: OUT OF TIME",
        "no kernels",
        "fails: FAILED",
        "2.1 times",
        "passes: passed",
    ]


def test_it_times_the_recipe_of_a_study_that_writes_none(tmp_path, images):
    (tmp_path / "study.yaml").write_text(
        f"collection: {images}\nsplit: {{test: 3, val: 2}}\nexperiments: {{a: {{}}}}"
    )
    (cell,) = make_plan(load_study(tmp_path / "study.yaml")).grid_cells
    timed = default_inception(tmp_path, image_size=80).training
    assert (timed.batch_norm, timed.clip_norm) == ("frozen", 2)
    resolved = {"piece_size": None, "schedule": timed.schedule}
    assert vars(timed) == vars(cell.settings.training) | resolved
