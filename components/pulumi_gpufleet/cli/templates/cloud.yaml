config:
  gpufleet:outputs: summary  # totals and counts; `full` lists every node and job
  gpufleet:backends:  # credentials come from each cloud's usual variables and files
    aws: {regions: [us-east-1]}
    # gcp: {project: my-project, regions: [us-central1]}
    # azure: {subscription_id: 00000000-0000-0000-0000-000000000000, regions: [eastus]}
    # lambda: {}
    # runpod: {}
    # verda: {}
  gpufleet:budget: 5  # dollars an hour, for the whole stack
  gpufleet:fleets:
    pool:
      nodes: 0..2  # only what the jobs need is bought
      blocks: auto
      resources: {gpu: 1..}
      # An idle node goes at the first `pulumi up` after this time, and bills until then.
      idle_duration: 10m
  gpufleet:jobs:
    hello:
      resources: {gpu: "nvidia:1"}
      commands:
        - nvidia-smi
