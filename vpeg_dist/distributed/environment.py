"""The environment in which Ray binds to loopback and makes no outbound requests.

Ray has no option to disable its probe of cloud metadata addresses. It skips the probe if its home
directory holds a cluster configuration, so Ray's processes get a private home that holds one.
"""

import os
from pathlib import Path

from vpeg_dist.storage.workspace import PACKAGE_DIRECTORY, get_cache_directory, get_workspace_uri

PRELOAD_MODULE_NAME = "vpeg_preload"
# These files must still be read from the user's home directory.
DEFAULT_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "AWS_CONFIG_FILE": ".aws/config",
}


def prepare_ray_environment(private_home: Path, auth_token: str) -> dict[str, str]:
    """Populate `private_home`, and return the environment variables to start Ray with."""
    private_home.mkdir(parents=True, exist_ok=True)
    (private_home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    _write_preload_module(private_home)
    search_path = filter(None, [os.environ.get("PYTHONPATH"), str(private_home)])
    aws_files = {
        variable: os.environ.get(variable) or str(Path.home() / relative_path)
        for variable, relative_path in DEFAULT_AWS_FILES.items()
    }
    return {
        "HOME": str(private_home),
        "PYTHONPATH": os.pathsep.join(search_path),
        "RAY_preload_python_modules": PRELOAD_MODULE_NAME,
        "VPEG_HOME": get_workspace_uri(),
        "VPEG_CACHE": str(get_cache_directory()),
        **aws_files,
        "RAY_JOB_STOP_WAIT_TIME_S": "30",  # Time to checkpoint, between SIGTERM and SIGKILL.
        # Ray Train would query the cluster that these name for this cluster's actors.
        **dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"), ""),
        "RAY_worker_niceness": "0",  # At Ray's default of 15, any busy process starves workers.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": auth_token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise Ray sends one report that says "disabled".
    }


def _write_preload_module(directory: Path) -> None:
    """Write a standalone module to `directory` that calls `configure_process` on import.

    It must not import vpeg_dist: a worker would load the installed copy before its job has
    selected a working directory.
    """
    source = (PACKAGE_DIRECTORY / "utils" / "process.py").read_bytes()
    (directory / f"{PRELOAD_MODULE_NAME}.py").write_bytes(source + b"\n\nconfigure_process()\n")
