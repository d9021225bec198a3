name: sweep
description: A learning-rate sweep that mixes gpufleet's components with other Pulumi resources
runtime:
  name: python
  options:
    virtualenv: ../../.venv
