"""The save pipeline. Start reading at pipeline.py, which runs these four stages on all ranks.

flatten.py    takes a caller's state apart into a `FlatState`: named tensors, and a tree spec
plan.py       chooses the tensors of it that this rank is to write
write.py      writes those under hidden names, and returns a `WriteResult`: files and index entries
commit.py     combines all results into a `Manifest`, and applies the operations that publish it

items.pyx holds the code of the write stage that runs once per tensor. parts.py keeps the data files
that another process is to commit.
"""
