"""Decisions, as pure functions of what is wanted, what was observed and the time."""
