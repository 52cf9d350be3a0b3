"""The save pipeline. Start reading at pipeline.py, which runs these four stages on all ranks.

flatten.py    takes a caller's state apart into a `FlatState`: named tensors, and a tree spec
plan.py       chooses the tensors of it that this rank is to write
write.py      writes those under hidden names, and returns a `WriteResult`: files and index entries
commit.py     combines all results into a `Manifest`, and applies the operations that publish it

Only a group of several ranks needs plan.py, and these:

digests.py       hashes replicas, to compare them
assignment.py    chooses the writers, on rank 0
optimizers.py    numbers the parameters of pipeline stages as those of one optimizer
shares.py        runs the write stage on all ranks, and joins the results

items.pyx holds the code of the write stage that runs once per tensor. parts.py keeps the data files
that another process is to commit.
"""
