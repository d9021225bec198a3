"""`gpufleet schema` prints a JSON Schema of stack files."""

import json


def command() -> None:
    """Print a JSON Schema of stack files, for completion in editors.

    Save it, and start a stack file with: # yaml-language-server: $schema=gpufleet.schema.json

    Example: gpufleet schema > gpufleet.schema.json
    """
    from gpufleet.spec.schema import stack_file_schema

    print(json.dumps(stack_file_schema(), indent=2))
