"""Buys an order's machines on any cloud: acquires them, waits for their boots, or rolls back."""
