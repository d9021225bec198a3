"""Read-only accounts of a stack: its outputs, its status, its orphans and its offline plan."""
