"""`python -m benchmarks.plain_probe FOLDER SIZE`: the short script that a user would write in place of `fit`."""

import sys

import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from transformers import AutoModel

MODEL = "facebook/dinov2-small"


@torch.no_grad()
def extract(folder: str, size: int) -> tuple[torch.Tensor, list[str]]:
    """Return the features and the label of each image in a folder of classes."""
    transform = transforms.Compose(
        [
            transforms.Resize(int(size / 0.875), transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    images = datasets.ImageFolder(folder, transform)
    model = AutoModel.from_pretrained(MODEL, use_kernels=False, local_files_only=True).eval()
    batches = [model(pixels).pooler_output.clone() for pixels, _ in DataLoader(images, batch_size=32)]
    return torch.cat(batches), [images.classes[target] for target in images.targets]


def train(folder: str, size: int) -> LogisticRegression:
    """Fit logistic regression with balanced class weights."""
    features, labels = extract(folder, size)
    return LogisticRegression(class_weight="balanced", max_iter=1000).fit(features.numpy(), labels)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
