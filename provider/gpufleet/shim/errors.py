"""The two failures that users read."""


class Refusal(Exception):
    """A call cannot be carried out. The client adds the host's name."""


class JobError(Exception):
    """A job cannot start. The message becomes the reason in its report."""
