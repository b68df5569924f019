"""Simulate a small fMRIPrep data set whose true connections are known."""

from bids_ecgcn.demo.dataset import Simulation, claim, simulate

__all__ = ["Simulation", "claim", "simulate"]
