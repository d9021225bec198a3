name: gpufleet
description: GPU fleets as code
main: stacks/
stackConfigDir: stacks/
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: .venv
