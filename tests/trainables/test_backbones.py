"""Backbones from each library: their features, their weights, and what is refused."""

import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import errors
from PIL import Image
from timm.data import ImageNetInfo

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath
from tests.backbones import COMMIT, SIZE, TIMM_VIT, VIT, own_features, put_in_hub_cache, save_transformers
from trainables.backbones.classifier import features_of
from trainables.backbones.imagenet import imagenet_lemmas, imagenet_synsets
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.transformers_encoder import load_encoder

KINDS = ["dinov2", "vit", "clip", "resnet", "timm_vit", "open_clip"]


def opened(name, **settings):
    return open_backbone(describe_backbone(Model(name=str(name), **settings), for_training=False))


@pytest.fixture
def cache(tmp_path):
    return StoragePath(str(tmp_path / "cache"))


@pytest.mark.parametrize("size", [SIZE, 48])
@pytest.mark.parametrize("kind", KINDS)
def test_features_are_the_librarys_own(backbones, cache, kind, size):
    pixels = torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    backbone = opened(backbones / kind, image_size=size)
    backbone.meta_model()
    features = backbone.starting_encoder(cache)(pixels)
    torch.testing.assert_close(features, own_features(backbones / kind, pixels), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_preprocessing_is_the_models_own(backbones, kind):
    spec = opened(backbones / kind).spec
    assert spec.mean == (0.4, 0.4, 0.4)
    assert spec.image_size == SIZE


def test_a_weights_file_of_another_size_has_its_position_table_resized(backbones, cache):
    file = str(backbones / "timm_vit/model.safetensors")
    encoder = opened("test_vit", weights=file, image_size=48, args=TIMM_VIT).starting_encoder(cache)
    pixels = torch.randn(2, 3, 48, 48)
    torch.testing.assert_close(encoder(pixels), own_features(backbones / "timm_vit", pixels))
    larger = opened(backbones / "vit", args={"image_size": 48}).starting_encoder(cache)
    assert larger.model.embeddings.position_embeddings.shape[1] == 1 + 6 * 6


@pytest.mark.parametrize(("kind", "other"), [("vit", "resnet"), ("open_clip", "vit"), ("timm_vit", "vit")])
def test_another_networks_weights_are_refused(backbones, cache, kind, other):
    backbone = opened(backbones / kind, weights=str(backbones / other / "model.safetensors"))
    with pytest.raises(BadInput, match="does not fit"):
        backbone.check_weights(cache)


def test_the_revision_is_part_of_the_identity(backbones, hub_cache):
    first = opened("hf-hub:facebook/dinov2-small").spec
    put_in_hub_cache(hub_cache, backbones / "dinov2", "facebook/dinov2-small", commit="b" * 40)
    assert first.revision == COMMIT
    assert opened("facebook/dinov2-small").spec.identity() != first.identity()
    assert opened(f"facebook/dinov2-small@{COMMIT}").spec.identity() == first.identity()


def test_a_folder_counts_by_its_weights_and_not_by_its_place(backbones, tmp_path):
    moved = shutil.copytree(backbones / "dinov2", tmp_path / "elsewhere")
    assert opened(moved).spec.identity() == opened(backbones / "dinov2").spec.identity()
    weights = safetensors.torch.load_file(moved / "model.safetensors")
    safetensors.torch.save_file(
        {key: value + 1 for key, value in weights.items()}, moved / "model.safetensors"
    )
    assert opened(moved).spec.identity() != opened(backbones / "dinov2").spec.identity()


def test_pickled_weights_are_refused(backbones, tmp_path):
    folder = shutil.copytree(backbones / "vit", tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(BadInput, match="unpickles nothing"):
        opened(folder)


@pytest.mark.parametrize(
    ("model_type", "message"), [("their_own", "runs none"), ("bert", "does not take images")]
)
def test_a_repositorys_code_never_runs(backbones, tmp_path, model_type, message):
    folder = shutil.copytree(backbones / "vit", tmp_path / "custom")
    (folder / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {
        "model_type": model_type,
        "auto_map": {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=message):
        opened(folder).meta_model()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nobody/nothing", "cannot be reached"),
        ("./no/such/folder", "Give a model's folder"),
        ("hf-hub:x", "owner"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(name, message):
    with pytest.raises(BadInput, match=message):
        opened(name)


def test_a_mirrors_plain_404_means_that_the_file_is_absent(backbones, monkeypatch):
    def download(repository, name, revision):
        if (backbones / "dinov2" / name).exists():
            return str(backbones / "dinov2" / name)
        not_found = OSError("Not Found")
        not_found.response = SimpleNamespace(status_code=404)
        raise errors.LocalEntryNotFoundError(name) from not_found

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert opened("someone/model").spec.library == "transformers"


def test_what_a_vits_file_leaves_out_is_as_in_its_processor(backbones, tmp_path):
    folder = shutil.copytree(backbones / "vit", tmp_path / "vit")
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    processor = transformers.ViTImageProcessor.from_pretrained(folder)
    spec = opened(folder).spec
    assert spec.mean == tuple(processor.image_mean)
    assert Image.Resampling[spec.interpolation.upper()] == processor.resample


def test_imagenets_classes_are_timms():
    info = ImageNetInfo()
    assert imagenet_lemmas() == info.label_descriptions(detailed=False, as_dict=True)
    assert imagenet_synsets() == info.label_names()


def test_a_timm_encoder_gives_what_enters_the_classifier(cache):
    backbone = opened("test_efficientnet", weights="random", image_size=SIZE)
    pixels = torch.randn(2, 3, SIZE, SIZE)
    network = backbone.build(classes=2, seed=0, cache=cache).eval()
    assert torch.equal(backbone.starting_encoder(cache)(pixels), features_of(network, pixels))


def features_of_saved(model, folder, cache, pixels):
    save_transformers(folder, model)
    backbone = opened(folder)
    backbone.meta_model()
    encoder = backbone.starting_encoder(cache)
    backbone.save_encoder(encoder, StoragePath(str(folder / "exported")))
    torch.testing.assert_close(load_encoder(str(folder / "exported")).eval()(pixels), encoder(pixels))
    return encoder(pixels)


@pytest.mark.parametrize(
    "config",
    [
        transformers.IJepaConfig(**VIT, intermediate_size=32),
        transformers.SegformerConfig(hidden_sizes=[8, 8, 10, 16], depths=[1] * 4),
    ],
    ids=lambda config: config.model_type,
)
def test_a_family_without_a_class_token_is_pooled_as_its_classifier_pools(tmp_path, cache, config):
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    pixels = torch.randn(2, 3, SIZE, SIZE)
    features = features_of_saved(model, tmp_path, cache, pixels)
    torch.testing.assert_close(model.classifier(features), model(pixels).logits)


def test_a_masked_autoencoder_sees_every_patch(tmp_path, cache):
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT, intermediate_size=32)).eval()
    pixels = torch.randn(2, 3, SIZE, SIZE)
    features = features_of_saved(model, tmp_path, cache, pixels)
    model.config.mask_ratio = 0.0
    torch.testing.assert_close(features, model(pixels).last_hidden_state[:, 0])


def test_a_family_whose_pooling_is_unknown_is_refused(tmp_path):
    config = transformers.GLPNConfig(hidden_sizes=[8, 8, 10, 16], depths=[1] * 4)
    save_transformers(tmp_path, transformers.GLPNModel(config))
    with pytest.raises(BadInput, match="neither a pooled output nor a class token"):
        opened(tmp_path).meta_model()
