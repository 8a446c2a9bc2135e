import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from search_spaces.config.keys import flatten, from_dict
from search_spaces.config.settings import Settings
from search_spaces.config.study import Split
from search_spaces.config.validation import with_values
from search_spaces.search import should_prune
from search_spaces.shapes.subsets import draw_subset, hash_subset_images
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.split import split_collection
from search_spaces.trials import BackboneSpec, TrialSpec, make_spec, resolve_defaults
from tests.support import table_of

SPLIT = Split(test=2, val=1)
TABLE = table_of({label: {"": 20} for label in "abcd"}).assign(digest=[f"{n:032x}" for n in range(80)])
BACKBONE = BackboneSpec(
    name="net.tag",
    weights="pretrained",
    image_size=64,
    source_size=128,
    eval_crop=0.875,
    interpolation="bicubic",
    mean=(0.5,) * 3,
    std=(0.5,) * 3,
)
UNIFORM = {"dataset": {"shape": "uniform", "classes": 4, "images": 3}}
SKEWED = {
    "dataset": {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 9, "tail_images": 3}
}


def spec(values, table=TABLE, seed=0, backbone=BACKBONE, source=None):
    index = SplitIndex(split_collection(table, SPLIT), SPLIT)
    settings = resolve_defaults(with_values({}, values), backbone)
    subset = draw_subset(index, settings.dataset)
    return make_spec(
        settings, seed, backbone, subset, hash_subset_images(index, subset, seed), {"loss": source}
    )


@pytest.mark.parametrize(
    ("values", "other"),
    [
        (SKEWED | {"dataset.head_images": 3}, UNIFORM),
        (SKEWED | {"dataset.train_on": "head"}, UNIFORM | {"dataset.classes": 2, "dataset.images": 9}),
        (UNIFORM | {"training.sampling": "uniform"}, UNIFORM),
        (UNIFORM | {"dataset.head_classes": 2}, UNIFORM),
        (UNIFORM | {"method": "svm", "training.lr": 1}, UNIFORM | {"method": "svm"}),
        (UNIFORM | {"svm.patience": 1, "remedy": "best"}, UNIFORM),
        (UNIFORM | {"training.workers": 2}, UNIFORM | {"training.piece_size": 16}),
        (
            UNIFORM | {"training.reference_batch": 32, "training.warmup": "gradual"},
            UNIFORM | {"training.reference_batch": 32},
        ),
    ],
)
def test_the_same_work_is_one_trial(values, other):
    assert spec(values).id == spec(other).id


def test_whatever_decides_the_result_changes_the_id():
    changes = [
        {},
        {"training.sampling": "uniform"},
        {"dataset.validate_on": "head"},
        {"training.lr": 0.1},
        {"method": "svm"},
    ]
    changes += [
        {"dataset.validate_on": "head", "dataset.head_classes": 3, "dataset.head_images": 3},
        {"training.workers": 2},
    ]
    ids = [spec(SKEWED | change).id for change in changes]
    ids += [spec(SKEWED, seed=1).id, spec(SKEWED, backbone=replace(BACKBONE, weights="0" * 32)).id]
    ids += [
        spec(SKEWED, TABLE.assign(digest=TABLE["digest"].str.replace("00", "11"))).id,
        spec(SKEWED, TABLE.replace({"label": {"d": "e"}})).id,
    ]
    ids += [
        spec(SKEWED | {"training.loss": {"use": "a.py:L"}}, source=source).id for source in ("x = 1", "x = 2")
    ]
    assert len(set(ids)) == len(ids)


def test_where_a_weights_file_lies_does_not_matter():
    assert spec(UNIFORM, backbone=replace(BACKBONE, weights_file="/a")).id == spec(UNIFORM).id


def test_ids_never_change():
    """If this fails, an upgrade would retrain every finished study. Change the code, not the ids."""
    found = [
        spec(values).id
        for values in (
            UNIFORM,
            SKEWED | {"method": "svm"},
            SKEWED | {"training.lr": 0.1, "dataset.validate_on": "head"},
        )
    ]
    assert found == ["eeef1846e9ad78fa", "da49e2c1458c04e8", "4d29cd590feab1b2"]


def test_defaults_never_change():
    """Ids leave defaults out, so a new setting keeps them, and a changed default would bring back stale results."""
    released = json.loads((Path(__file__).parents[1] / "fixtures/format-1/defaults.json").read_text())
    assert released.items() <= json.loads(json.dumps(flatten(asdict(Settings())))).items()


def test_a_spec_survives_json():
    written = spec(
        SKEWED | {"dataset.validate_on": "head", "training.loss": {"use": "a.py:L", "args": {"gamma": 2}}},
        source="x",
    )
    assert from_dict(TrialSpec, json.loads(json.dumps(asdict(written)))) == written


def test_a_candidate_under_the_median_is_pruned_once_it_has_had_a_chance():
    completed_curves = [[10, 20, 30, 40], [20, 40, 60, 80], [30, 60, 90, 95]]
    assert should_prune([5, 39], completed_curves, 4)
    assert not should_prune([40, 5], completed_curves, 4)
    assert not should_prune([5], completed_curves, 4)
    assert not should_prune([5, 5], completed_curves[:2], 4)
    assert not should_prune([5] * 4, completed_curves, 4)
