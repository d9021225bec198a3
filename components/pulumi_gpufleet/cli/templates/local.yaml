config:
  gpufleet:outputs: summary  # totals and counts; `full` lists every node and job
  gpufleet:fleets:
    here:
      local: true
      blocks: flexible  # each job takes just the GPUs, CPUs and memory that it asks for
  gpufleet:jobs:
    hello:
      resources: {cpu: 1.., memory: 256MB..}  # for a GPU, add gpu: 1
      commands:
        - echo "Hello from $DSTACK_RUN_NAME, on $(nproc) CPU(s)"
