"""Optimal trajectories of a known plant."""
