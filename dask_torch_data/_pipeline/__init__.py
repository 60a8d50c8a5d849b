"""Takes a batch from its indices to its tensors, with rows fetched ahead where possible.

Rows that were fetched ahead are checked against the indices that are really asked for, so a wrong
guess costs time and never changes what a read returns.
"""
