"""Connectivity measures. Every matrix is row = source, column = target.

A series is a (volume, region) array. A row of NaN is a dropped volume or the gap between two
runs; a column of NaN is a missing region.
"""
