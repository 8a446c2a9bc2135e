"""All that Longtail does to Ray's private parts. Check it whenever Ray's pinned version changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_cloud_lookup(dashboard_modules: str = "StateHead") -> Iterator[None]:
    """Keep a Ray that starts here on 127.0.0.1, and from asking the cloud metadata addresses where it runs.

    The dashboard's usage module does that even with usage statistics off, and Ray has no switch for it.
    So the dashboard starts with only the modules named; Ray Train needs `StateHead` to free its CPUs.
    """
    from ray._private import ray_constants, services

    start_process = services.start_ray_process
    binds_outer_address = ray_constants.ENABLE_RAY_CLUSTER

    def start_with_fewer_modules(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [word for word in command if not word.startswith("--modules-to-load")]
            command.append(f"--modules-to-load={dashboard_modules}")
        return start_process(command, process_type, *args, **options)

    services.start_ray_process = start_with_fewer_modules
    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before we set its environment
    try:
        yield
    finally:
        services.start_ray_process = start_process
        ray_constants.ENABLE_RAY_CLUSTER = binds_outer_address
