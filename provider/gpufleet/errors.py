"""The root of every error that users are meant to read."""


class GpufleetError(Exception):
    """Its message stands alone, and is shown with no traceback."""
