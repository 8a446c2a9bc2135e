"""`python -m benchmarks.plain_predict MODEL FOLDER`: a DataLoader loop as in timm's guide. It prints each class."""

import json
import os
import sys

import timm
import torch
from torchvision import datasets

if __name__ == "__main__":
    model = timm.create_model(f"local-dir:{sys.argv[1]}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = datasets.ImageFolder(sys.argv[2], transform)
    loader = torch.utils.data.DataLoader(images, batch_size=32, num_workers=len(os.sched_getaffinity(0)))
    with torch.no_grad():
        predicted = torch.cat([model(batch).argmax(dim=1) for batch, _ in loader])
    print(json.dumps([model.pretrained_cfg["label_names"][index] for index in predicted]))
