"""Cloud adapters behind one protocol, and the price catalog."""
