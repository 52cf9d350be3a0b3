"""A checkpoint in S3, behind a slow link, against boto3's default transfers of the same bytes."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import numpy as np
import pytest

import tsckpt
from bench.peers import holds
from bench.race import Peer, race

ENDPOINT = os.getenv("TSCKPT_S3_ENDPOINT")
TENSOR_BYTES, MAX_GROWTH = 16 << 20, 512 << 20

pytestmark = pytest.mark.skipif(not ENDPOINT, reason="needs the server that `make bench` starts")


def client_for(endpoint):
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


def options_for(endpoint):
    return {"storage_options": {"endpoint_url": endpoint, "key": "test", "secret": "test"}}


@pytest.fixture(scope="module")
def distant():
    """The endpoint at the other end of the link."""
    with contextlib.suppress((near := client_for(ENDPOINT)).exceptions.BucketAlreadyOwnedByYou):
        near.create_bucket(Bucket="bench")
    command = [
        sys.executable,
        Path(__file__).with_name("slow_link.py"),
        str(urlsplit(ENDPOINT).port),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as link:
        yield f"http://127.0.0.1:{int(link.stdout.readline())}"
        link.kill()


@pytest.fixture(scope="module", params=[256, pytest.param(2560, marks=pytest.mark.large)])
def data(request):
    return np.random.default_rng(0).bytes(request.param << 20)


def tensors_in(data):
    rows = np.frombuffer(data, np.uint8).reshape(-1, TENSOR_BYTES)
    return {f"layer_{number:03}": row for number, row in enumerate(rows)}


def s3_race(work, data, *arguments):
    size = len(data) >> 20
    rounds = 3 if size < 1024 else 1
    race(f"{size:,} MiB {work}", *arguments, rounds=rounds, memory=MAX_GROWTH)


def test_save(distant, data):
    keys = (f"{len(data)}-{number}" for number in itertools.count())
    client, near = client_for(distant), client_for(ENDPOINT)

    def ours():
        tsckpt.save(url := f"s3://bench/{next(keys)}", tensors_in(data), **options_for(distant))
        return lambda: tsckpt.load(url, **options_for(ENDPOINT))

    def theirs():
        client.upload_fileobj(io.BytesIO(data), "bench", key := next(keys))
        return lambda: tensors_in(near.get_object(Bucket="bench", Key=key)["Body"].read())

    peers = [Peer("boto3", theirs)]
    s3_race("to S3", data, ours, peers, lambda read: holds(tensors_in(data))(read()))


def test_load(distant, data):
    key, client = f"{len(data)}-model", client_for(distant)
    tsckpt.save(f"s3://bench/{key}", tensors_in(data), **options_for(ENDPOINT))

    def ours():
        return tsckpt.load(f"s3://bench/{key}", **options_for(distant))

    def theirs():
        client.download_fileobj("bench", f"{key}.data-00000-of-00001", file := io.BytesIO())
        return tensors_in(file.getbuffer())

    s3_race("from S3", data, ours, [Peer("boto3", theirs)], holds(tensors_in(data)))
