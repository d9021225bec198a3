"""Every decision, as pure functions of the desired state, what was observed and the time."""
