"""The save pipeline. Each stage hands plain data to the next.

    flatten.py    a caller's state  ->  FlatState     named tensors, and a tree spec
    plan.py       FlatState         ->  FlatState     the tensors that this rank is to write
    write.py      FlatState         ->  WriteResult   data files under hidden names, index entries
    commit.py     WriteResults      ->  Manifest  ->  a list of Put, Link, Write, Remove and Sync

pipeline.py runs the stages on all ranks, and is the place to start reading. items.pyx is the part
of write.py that runs once per tensor. parts.py keeps data files that another process is to commit.
"""
