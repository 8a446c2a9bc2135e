"""Tiny random backbones, saved by each library itself, and each library's own features for some pixels."""

import json
import shutil

import open_clip
import safetensors.torch
import timm
import torch
import transformers

SIZE = 32
VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIZE,
    "patch_size": 8,
}
TIMM_VIT = {"depth": 2, "embed_dim": 16, "num_heads": 2, "patch_size": 8}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
PREPROCESSOR = {"image_mean": [0.4] * 3, "image_std": [0.3] * 3, "size": SIZE, "resample": 2}
COMMIT = "a" * 40


def save_transformers(folder, model):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))


def save_timm(folder, name, **args):
    model = timm.create_model(name, **args)
    model.pretrained_cfg |= {"input_size": (3, SIZE, SIZE), "mean": (0.4,) * 3}
    timm.models._hub.save_for_hf(model, folder, model_args=args, safe_serialization=True)


def save_open_clip(folder):
    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": SIZE, "layers": 2, "width": 16, "head_width": 8, "patch_size": 8},
        "text_cfg": {"context_length": 4, "vocab_size": 10, "width": 8, "heads": 1, "layers": 1},
    }
    folder.mkdir()
    preprocessing = {"mean": [0.4] * 3, "std": [0.3] * 3}
    (folder / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing})
    )
    safetensors.torch.save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")


def save_all(folder):
    """Write one folder for each kind of backbone, named as in `own_features`."""
    torch.manual_seed(0)
    save_transformers(folder / "dinov2", transformers.Dinov2Model(transformers.Dinov2Config(**VIT)))
    vit = transformers.ViTConfig(**VIT, intermediate_size=32)
    save_transformers(folder / "vit", transformers.ViTForImageClassification(vit))
    clip = transformers.CLIPConfig(
        vision_config=VIT | {"intermediate_size": 32}, text_config=TEXT, projection_dim=8
    )
    save_transformers(folder / "clip", transformers.CLIPModel(clip))
    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    save_transformers(folder / "resnet", transformers.ResNetForImageClassification(resnet))
    save_timm(folder / "timm_vit", "test_vit", img_size=SIZE, **TIMM_VIT)
    save_open_clip(folder / "open_clip")
    return folder


@torch.no_grad()
def own_features(folder, pixels):
    """Compute features as a user of the library would, with nothing of Longtail's."""
    size = pixels.shape[-1]
    if folder.name == "open_clip":
        return (
            open_clip.create_model(f"local-dir:{folder}", force_image_size=size).eval().encode_image(pixels)
        )
    if folder.name == "timm_vit":
        return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, img_size=size).eval()(
            pixels
        )
    model = transformers.AutoModel.from_pretrained(folder, use_kernels=False)
    if folder.name == "vit":
        return model(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    if folder.name == "clip":
        return model.vision_model(pixels, interpolate_pos_encoding=True).pooler_output
    return model(pixels).pooler_output.flatten(1)


def put_in_hub_cache(cache, folder, repository, commit=COMMIT):
    """Lay a model out as huggingface_hub does after a download."""
    root = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs/main").write_text(commit)
