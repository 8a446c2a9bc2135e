"""`make gpu`: the CUDA tests and the GPU rows in one call of under eight minutes, with the results in a file.

It needs only the training libraries, pytest and hypothesis: no Ray, and no download.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import torch

SECONDS_IN_ALL = 460
# What each step runs, most important first, and the seconds that it leaves to those after it.
STEPS = {
    "CUDA tests": (["-m", "pytest", "-q", "tests/trainables/test_cuda.py"], 280),
    "Inception-v3": (["-m", "benchmarks", "gpu"], 130),
    "Frozen backbones": (["-m", "benchmarks", "gpu-frozen"], 60),
    "SVM": (["-m", "benchmarks", "gpu-svm"], 0),
}


def run_steps(steps: Mapping[str, tuple[Sequence[str], float]], seconds: float, results: Path) -> bool:
    """Run each step in what time it has, adding its output to the file as it comes. Say whether all passed."""
    end = time.monotonic() + seconds
    passed = True
    with results.open("a", encoding="utf-8", buffering=1) as file:
        for name, (arguments, reserved) in steps.items():
            print(f"{name} ...", flush=True)
            file.write(f"\n## {name}\n")
            began = time.monotonic()
            status = _run_python(arguments, end - reserved - began, file)
            verdict = {0: "passed", None: "OUT OF TIME"}.get(status, "FAILED")
            file.write(f"{name}: {verdict} after {time.monotonic() - began:.0f} s\n")
            passed &= status == 0
    return passed


def _run_python(arguments: Sequence[str], seconds: float, output: IO[str]) -> int | None:
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its loader processes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("results", type=Path, help="the file to write")
    results = parser.parse_args().results
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here, so there is nothing to test or to time.")
    results.parent.mkdir(parents=True, exist_ok=True)
    results.write_text(
        f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, {os.cpu_count()} cores, "
        f"torch {torch.__version__}, CUDA {torch.version.cuda}\n",
        encoding="utf-8",
    )
    with tempfile.TemporaryDirectory(prefix="longtail-gpu-") as scratch:  # so the rows share their images
        steps = {
            name: ([*arguments, "--scratch", scratch] if "benchmarks" in arguments else arguments, reserved)
            for name, (arguments, reserved) in STEPS.items()
        }
        passed = run_steps(steps, SECONDS_IN_ALL, results)
    print(f"{results.read_text(encoding='utf-8')}\nThis is also in {results}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
