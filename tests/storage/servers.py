"""S3 is moto's server, and also the one that TSCKPT_S3_ENDPOINT names."""

import contextlib
import os

import pytest

S3_SERVERS = ["moto", *filter(None, [os.getenv("TSCKPT_S3_ENDPOINT")])]


@contextlib.contextmanager
def s3_server(endpoint):
    """Gives the storage options that reach it. It has a bucket called "tests"."""
    s3fs = pytest.importorskip("s3fs")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        if endpoint == "moto":
            moto = pytest.importorskip("moto.server")
            server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
            server.start()
            stack.callback(server.stop)
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
        s3fs.S3FileSystem(**options).mkdirs("tests", exist_ok=True)
        yield options
