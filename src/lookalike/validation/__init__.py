"""Metrics, and the checks of the gate."""
