"""Each default backbone loads its published weights, and learns real digits by each method that suits it."""

import json

import pytest
import yaml

from orchestrator.cli.demo import write_digits
from orchestrator.rendering import render
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from storage.fs.paths import StoragePath
from tests.published_weights import is_downloaded

pytestmark = pytest.mark.slow

INCEPTION = "timm/inception_v3.tv_in1k"
RESNET = "timm/resnet18.a1_in1k"
MODELS = {
    INCEPTION: {"image_size": 75},
    RESNET: {"name": "resnet18.a1_in1k", "image_size": 64},
    CPU_BACKBONE: {"name": CPU_BACKBONE, "image_size": 56},
    GPU_BACKBONE: {"name": GPU_BACKBONE, "image_size": 56},
}
CLASSES = 4
# Guessing scores 25.
LEARNT = 70


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    write_digits(StoragePath(str(folder)))
    return folder


@pytest.fixture
def result_of(digits, tmp_path, run_here):
    def run(repository, test=15, val=5, images=16, **settings):
        if not is_downloaded(repository):
            pytest.skip(f"{repository} could not be downloaded. `make weights` tries again.")
        study = {
            # That search would put all the digits through each network.
            "collection": {"path": str(digits), "find_related": False},
            "split": {"test": test, "val": val},
            "dataset": {"shape": "uniform", "classes": CLASSES, "images": images},
            "experiments": {"only": {"model": MODELS[repository]} | settings},
        }
        (tmp_path / "study.yaml").write_text(json.dumps(study))
        (result,) = run_here(tmp_path / "study.yaml").results.to_dict("records")
        return result

    return run


@pytest.mark.parametrize("method", ["svm", "probe"])
@pytest.mark.parametrize("repository", MODELS)
def test_a_linear_classifier_learns(result_of, repository, method):
    assert result_of(repository, method=method)["accuracy"] > LEARNT


@pytest.mark.parametrize("repository", [CPU_BACKBONE, GPU_BACKBONE])
def test_an_adapter_learns(result_of, repository):
    assert result_of(repository, method="adapter", training={"max_epochs": 3})["accuracy"] > LEARNT


def test_inception_learns_by_the_default_recipe(result_of):
    assert result_of(INCEPTION, training={"max_epochs": 14})["accuracy"] > LEARNT


@pytest.mark.parametrize("repository", [RESNET, CPU_BACKBONE])
def test_a_fine_tune_learns_with_no_training_key(result_of, repository):
    assert result_of(repository)["accuracy"] > LEARNT


def test_resnet_learns_by_the_cpu_presets_recipe(result_of):
    preset = yaml.safe_load(render("_recipe.yaml.j2", cpu=True, sites=False))
    assert result_of(RESNET, **preset)["accuracy"] > LEARNT


@pytest.mark.parametrize("model", [{}, {"args": {"aux_logits": True}}])
def test_inception_trains_at_its_own_size_though_its_file_has_no_auxiliary_head(result_of, model):
    result = result_of(INCEPTION, test=1, val=1, images=1, model=model, training={"max_epochs": 1})
    assert (result["model.image_size"], result["outcome"]) == (299, "complete")
