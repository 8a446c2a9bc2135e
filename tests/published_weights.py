"""Downloads the published weights of the default backbones, for `test_published_weights.py`.

It uses nothing of Longtail's, so that a fault in Longtail's own loading fails those tests, and cannot skip them.
"""

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

TIMM_FILES = ["model.safetensors"]
TRANSFORMERS_FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]
REPOSITORIES = {
    "timm/inception_v3.tv_in1k": TIMM_FILES,
    "timm/resnet18.a1_in1k": TIMM_FILES,
    "facebook/dinov2-small": TRANSFORMERS_FILES,
    "facebook/dinov2-base": TRANSFORMERS_FILES,
}


def is_downloaded(repository):
    return all(isinstance(try_to_load_from_cache(repository, file), str) for file in REPOSITORIES[repository])


def main():
    for repository, files in REPOSITORIES.items():
        if is_downloaded(repository):
            continue
        try:
            for file in files:
                hf_hub_download(repository, file)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as refusal:
            print(
                f"The download of {repository} was refused ({type(refusal).__name__}). Its tests will be skipped."
            )


if __name__ == "__main__":
    main()
