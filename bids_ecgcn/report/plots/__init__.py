"""The figures that both the page and `bids_ecgcn.plotting` draw, from an analysis's results.

A function here chooses the rows, and one in `figures/` draws them. The docstrings are the users'.
"""
