"""Answers reads by index, from rows fetched ahead where possible.

Everything fetched ahead is checked against the indices that are really asked for, so a wrong
guess costs time and never changes what a read returns.
"""
