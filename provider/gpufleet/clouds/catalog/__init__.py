"""The price catalog, and the search for a fleet's offers in it and in the clouds."""
