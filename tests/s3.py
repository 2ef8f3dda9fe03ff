"""An S3 server on loopback: MinIO, which `.ci/run` puts in the environment's folder `s3`."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import urllib.request

import pytest

from tests.cluster import until

_USER, _PASSWORD = "groupcomm", "only-for-tests"


@contextlib.contextmanager
def server(folder):
    """Give the variables with which fsspec reaches it."""
    program = shutil.which("minio", path=f"{sys.prefix}/s3/bin") or shutil.which("minio")
    if not program:
        pytest.skip("MinIO is not installed")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    settings = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    (folder / "objects" / "bucket").mkdir(parents=True)
    command = [program, "server", "--quiet", "--address", address, folder / "objects"]

    def is_ready():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"http://{address}/minio/health/cluster"):
            return True

    with subprocess.Popen(command, env={"PATH": os.environ["PATH"], **settings}) as process:
        try:
            until(is_ready)
            yield {
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ACCESS_KEY_ID": _USER,
                "AWS_SECRET_ACCESS_KEY": _PASSWORD,
                "AWS_EC2_METADATA_DISABLED": "true",
                "no_proxy": "127.0.0.1",
            }
        finally:
            process.kill()
