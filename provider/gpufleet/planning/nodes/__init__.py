"""Which nodes the stack has, how each is reached, and what its status is."""
