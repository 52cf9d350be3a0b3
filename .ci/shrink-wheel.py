"""Compresses a wheel again with Zopfli, which saves 4% over zlib: SOURCE FOLDER"""

import sys
import zipfile
from pathlib import Path

import zopfli

source, folder = map(Path, sys.argv[1:])
folder.mkdir(exist_ok=True)
with zipfile.ZipFile(source) as old, zopfli.ZipFile(str(folder / source.name), "w") as new:
    for member in old.infolist():
        if not member.is_dir():
            new.writestr(member, old.read(member))
