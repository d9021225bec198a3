"""The root of every error that users are meant to read."""


class GpufleetError(Exception):
    """An error for users to read. Its message stands alone, and is shown with no traceback."""
