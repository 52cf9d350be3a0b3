"""A cluster saves an array by rows and loads it by columns: python with_dask.py PREFIX"""

import sys

import dask.array as da
from dask.distributed import Client

import tsckpt.dask

if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        embedding = da.random.default_rng(0).random((4000, 600), chunks=(1000, -1))
        tsckpt.dask.save(path, {"embedding": embedding, "step": 7})

        loaded = tsckpt.dask.load(path, chunks={"embedding": (-1, 200)})["embedding"]
        print("chunks", loaded.chunksize, "equal", (loaded == embedding).all().compute())
