"""Which offers a fleet may buy, and in what order."""
