"""Orders as pure functions of seed, epoch and position, and where a job stands in them.

Saved states point into these orders, so no index may ever change. Apart from the mode that
matches torch, they rest only on the integer arithmetic in ``hashing``.
"""
