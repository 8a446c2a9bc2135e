"""`python -m benchmarks [ROW ...] [--collection FOLDER] [--scratch FOLDER]`"""

import argparse
import importlib
import tempfile
from pathlib import Path

# By name, since the GPU rows must run where only the training libraries are installed.
ROWS = {
    "startup": "scale.startup",
    "ray": "ray_start.patches",
    "dinov2": "own_dinov2.in_fit",
    "searches": "searches.growth",
    "mlflow": "mlflow_share.of_driver",
    "fit": "fit.cold_and_again",
    "busy": "fit.on_busy_cores",
    "camera": "study.on_camera_jpegs",
    "thumbnails": "study.on_thumbnails",
    "bucket": "bucket.requests_per_trial",
    "shrinking": "study.shrinking",
    "throughput": "throughput.on_cpu",
    "timm": "against_timm.epochs",
    "timm-accuracy": "against_timm.accuracy",
    "svm": "svm.on_cpu",
    "predict": "predict.large_jpegs",
    "planning": "scale.planning",
    "classes": "scale.many_classes",
    "memory": "scale.memory",
    "features": "feature_memory.loading",
    "checking": "scale.checking",
    "curation": "stored_features.curation",
    "inaturalist": "stored_features.inaturalist",
    "serving": "serving.one_image",
    "related": "related.growth",
    "related-in-fit": "fit.with_and_without_related",
    "gpu": "inception_on_gpu.against_stock_loop",
    "gpu-frozen": "frozen.on_gpu",
    "gpu-svm": "svm.on_gpu",
}

parser = argparse.ArgumentParser(
    prog="python -m benchmarks", description="Compare Longtail with plain scripts."
)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(ROWS)}; by default all")
parser.add_argument(
    "--collection",
    type=Path,
    help="a folder per class, for the rows that docs/performance.md names",
)
parser.add_argument("--scratch", type=Path, help="keep the generated images here, to use them again")
options = parser.parse_args()
if unknown := set(options.rows) - set(ROWS):
    parser.error(f"no such row: {', '.join(unknown)}")
with tempfile.TemporaryDirectory(prefix="longtail-bench-") as temporary:
    scratch = (options.scratch or Path(temporary)).resolve()
    scratch.mkdir(parents=True, exist_ok=True)
    for row in options.rows or ROWS:
        module, function = ROWS[row].split(".")
        getattr(importlib.import_module(f"benchmarks.{module}"), function)(
            scratch, options.collection and options.collection.resolve()
        )
