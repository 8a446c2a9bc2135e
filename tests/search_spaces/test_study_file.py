import json

import pytest

from search_spaces.config.study_file import parse_overrides, parse_study
from search_spaces.errors import BadInput

TOP = "collection: photos\n"
ONE = "experiments:\n  a: {}\n"


def parse(text, *overrides):
    return parse_study(text, "s.yaml", "s", parse_overrides(overrides))


def test_the_defaults_are_the_papers_recipe():
    study = parse(TOP + ONE)
    settings = study.points[0].settings
    assert (study.name, study.seeds, study.split.test, study.split.val) == ("s", (0,), 30, 10)
    assert (settings.model.name, settings.training.lr, settings.training.batch_size) == (
        "inception_v3",
        0.0045,
        32,
    )


def test_overrides_merge_key_by_key_and_grids_multiply():
    study = parse(
        TOP
        + """seeds: [1, 2]
training: {lr: 0.5, augment: {flip: false}}
experiments:
  a:
    training.augment: {brightness: 0}
    dataset: {shape: uniform}
    grid: {dataset.classes: [2, 3], dataset: {images: [4, 5]}}
  b: {seeds: [7]}
"""
    )
    sizes = [(point.settings.dataset.classes, point.settings.dataset.images) for point in study.points[:4]]
    training = study.points[0].settings.training
    assert sizes == [(2, 4), (2, 5), (3, 4), (3, 5)]
    assert (training.lr, training.augment.flip, training.augment.brightness) == (0.5, False, 0)
    assert [point.seeds for point in study.points[3:]] == [(1, 2), (7,)]


@pytest.mark.parametrize(
    ("overrides", "trials"),
    [
        ([], [6, 6, None]),
        (["training.lr=0.1"], [None, 6, None]),
        (["training.lr=0.1", "training.weight_decay=0"], [None] * 3),
    ],
)
def test_a_search_whose_ranges_are_in_variants_reads_back_as_it_ran(overrides, trials):
    text = """variants:
  rate: {search: {space: {training.lr: {low: 0.001, high: 0.3}}}}
  decay: {search: {space: {training.weight_decay: {low: 0.001, high: 0.3}}}}
  fixed: {training.lr: 0.2}
experiments:
  each: {grid: {variant: [rate, decay, fixed]}, search: {trials: 6}}
"""
    study = parse(TOP + text, *overrides)
    assert [point.search and point.search.trials for point in study.points] == trials
    again = parse(json.dumps(study.document))
    assert [(point.settings, point.search) for point in again.points] == [
        (point.settings, point.search) for point in study.points
    ]


def test_set_beats_experiments_and_reaches_into_them():
    text = (
        TOP
        + "experiments:\n  a:\n    training: {lr: 0.1}\n    grid: {training.max_epochs: [1, 2], remedy: [none]}\n"
    )
    study = parse(
        text, "training.lr=1e-2", "training.max_epochs=9", "experiments.a.grid.remedy=[ncm, crt]", "name=007"
    )
    found = [
        (point.settings.training.lr, point.settings.training.max_epochs, point.settings.remedy)
        for point in study.points
    ]
    assert study.name == "007"
    assert found == [(0.01, 9, "ncm"), (0.01, 9, "crt")]
    assert parse(TOP + ONE, "collection.images_root=x").collection.path == "photos"


def test_yaml_reads_as_people_mean_it():
    text = """name: 2024.10
collection: {path: photos\\birds.csv, columns: {label: no}}
training: &recipe {lr: 1e-3, max_epochs: 010, patience: ~, augment: {flip: no}}
experiments:
  no:
    training: {<<: *recipe, batch_size: 1_024}
"""
    study = parse(text.replace("\n", "\r\n"))
    point = study.points[0]
    training = study.points[0].settings.training
    assert (study.name, study.collection.columns.label, point.experiment) == ("2024.10", "no", "no")
    assert (training.lr, training.max_epochs, training.patience, training.batch_size) == (
        0.001,
        10,
        None,
        1024,
    )
    assert training.augment.flip is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainig: {lr: 1}\n" + ONE, "line 2: trainig is not a known key. Did you mean training?"),
        ("lr: 1\n" + ONE, "line 2: lr is not a known key. Did you mean training.lr?"),
        ("training:\n  lr: fast\n" + ONE, "line 3: training.lr cannot be fast"),
        ("training: {lr: 0,01}\n" + ONE, "line 2: training.01 is not a known key. Write a number with"),
        ("training: {lr:1e-3}\n" + ONE, "Put a space after the colon"),
        ("training: {lr: -1}\n" + ONE, "greater than 0"),
        ("training: {lr: nan}\n" + ONE, "finite"),
        ("training: {max_epochs: true}\n" + ONE, "needs a number"),
        ("method: smv\n" + ONE, "'finetune', 'svm', 'probe' or 'adapter'"),
        ("model: resnet18\n" + ONE, "model cannot be resnet18"),
        ("model: {eval_crop: 87.5}\n" + ONE, "model.eval_crop cannot be 87.5"),
        ("seeds: 3\n" + ONE, "a list"),
        ("seeds: [1, 1]\n" + ONE, "different whole numbers"),
        ("seeds: [0]\nseeds: [1]\n" + ONE, "line 3: seeds is repeated from line 2"),
        ("training.lr: 1\ntraining: {lr: 2}\n" + ONE, "training.lr is given twice"),
        ("training:\n\tlr: 1\n" + ONE, "line 3.*tab"),
        ('workspace: "C:\\data\\x"\n' + ONE, "line 2.*Windows path"),
        ("", "experiments is missing"),
        ("dataset: {classes: 5}\n" + ONE, "line 2: dataset.classes does nothing with shape all"),
        ("dataset: {shape: uniform, classes: 5}\n" + ONE, "dataset.images is missing"),
        ("dataset: {train_on: head}\n" + ONE, "needs dataset.head_classes"),
        ("training: {warmup: gradual}\n" + ONE, "set training.reference_batch"),
        ("training: {schedule: {milestones: [2]}}\n" + ONE, "milestones does nothing with kind exponential"),
        ("report: {shots: [20, 100]}\n" + ONE, "give the larger first"),
        ("experiments:\n  a:\n    grid:\n      training.lrr: [1]\n", "line 5.*Did you mean training.lr"),
        ("experiments:\n  a:\n    grid:\n      training.lr: 1\n", "line 5.*give a list"),
        ("experiments:\n  a:\n    grid:\n      training.lr: [1, x]\n", "line 5.*cannot be x"),
        ("experiments:\n  a:\n    split: {test: 1}\n", "line 4: split applies to the whole study"),
        ("experiments:\n  a:\n    search: {space: {training.lr: {low: 1, high: 0.1}}}\n", "low below high"),
        (
            "experiments:\n  a:\n    search: {space: {training.momentum: {low: 0.5, high: 2}}}\n",
            "less than 1",
        ),
        (
            "method: svm\nexperiments:\n  a:\n    search: {space: {training.lr: [1, 2]}}\n",
            "method ignores it",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(BadInput, match=message):
        parse(TOP + text)


def test_a_mistake_in_set_is_blamed_on_set():
    with pytest.raises(BadInput, match=r"--set: training\.lrr is not a known key"):
        parse(TOP + ONE, "training.lrr=1")


def test_limits_are_refused_before_any_work():
    laughs = "a0: &a0 [x, x, x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
    )
    for text in (laughs, "a: &a [*a]", "#" * 1_000_001):
        with pytest.raises(BadInput, match="limit of 1 MB"):
            parse(text)
    values = list(range(2, 102))
    grid = f"{{training.max_epochs: {values}, training.patience: {values}, training.batch_size: {values}}}"
    with pytest.raises(BadInput, match="1,000,000 cells, over the limit of 100,000"):
        parse(TOP + f"experiments: {{a: {{grid: {grid}}}}}")


def test_a_grid_at_the_top_is_sent_to_an_experiment():
    with pytest.raises(BadInput, match=r"line 2: grid is not a known key\. A grid belongs to an experiment"):
        parse_study("collection: a\ngrid: {training.lr: [1, 2]}\nexperiments: {a: {}}", "s.yaml", "s")


def test_an_emoji_that_json_escaped_is_read_whole():
    text = '{"name": "\\ud83d\\udc26", "collection": "a", "experiments": {"\\ud83d\\udc26": {}}}'
    study = parse_study(text, "s.yaml", "s")
    assert [study.name, *study.experiments] == ["\N{BIRD}"] * 2
    with pytest.raises(BadInput, match="half of a character"):
        parse_study(text.replace("\\udc26", ""), "s.yaml", "s")
