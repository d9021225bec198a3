"""Which jobs start, restart and stop, and where. The Schedule resource carries this out."""
