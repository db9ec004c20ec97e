"""Measuring speed: sweeps, their table, and the plots and answers drawn from it."""
