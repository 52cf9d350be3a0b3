"""An object store in memory. As on a real one, an object appears whole, once it is closed."""

import itertools
import time
from typing import ClassVar

import fsspec
from fsspec.spec import AbstractBufferedFile

_versions = itertools.count()


class MockStore(fsspec.AbstractFileSystem):
    """Each request is made by `around(verb, key, request)`."""

    protocol = "mock"
    objects: ClassVar = {}  # by key: the bytes, a version and a time

    @staticmethod
    def around(verb, key, request):
        return request()

    def ls(self, path, detail=True, **_):
        folder = self._strip_protocol(path) + "/"
        keys = self.around("LIST", folder, lambda: list(self.objects))
        below = {key.removeprefix(folder).split("/")[0] for key in keys if key.startswith(folder)}
        if not below:
            raise FileNotFoundError(path)
        names = sorted(folder + name for name in below)
        return list(map(self.info, names)) if detail else names

    def info(self, path, **_):
        key = self._strip_protocol(path)
        if found := self.around("HEAD", key, lambda: self.objects.get(key)):
            data, version, when = found
            return {"name": key, "type": "file", "size": len(data), "etag": version, "mtime": when}
        self.ls(path, detail=False)
        return {"name": key, "type": "directory", "size": 0}

    def _open(self, path, mode="rb", **options):
        return _File(self, path, mode, **options)

    def cp_file(self, source, target):
        def copy():
            if (found := self.objects.get(self._strip_protocol(source))) is None:
                raise FileNotFoundError(source)
            self.upload(key, found[0])

        self.around("COPY", key := self._strip_protocol(target), copy)

    def _rm(self, path):
        key = self._strip_protocol(path)
        self.around("DELETE", key, lambda: self.objects.pop(key, None))

    @classmethod
    def upload(cls, key, data):
        cls.objects[key] = data, next(_versions), time.time()


class _File(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        if found := self.fs.around("GET", self.path, lambda: self.fs.objects.get(self.path)):
            return found[0][start:end]
        raise FileNotFoundError(self.path)

    def _upload_chunk(self, final=False):
        if final:
            data = self.buffer.getvalue()
            self.fs.around("PUT", self.path, lambda: self.fs.upload(self.path, data))
        return final


fsspec.register_implementation("mock", MockStore, clobber=True)
