"""Runs the sides of the comparison in turns, and publishes the results."""
