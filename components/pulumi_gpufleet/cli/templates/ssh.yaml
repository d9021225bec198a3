config:
  gpufleet:outputs: summary  # totals and counts; `full` lists every node and job
  gpufleet:fleets:
    lab:
      blocks: flexible  # each job takes just the GPUs, CPUs and memory that it asks for
      ssh_config:
        user: ubuntu
        # With no identity_file, your SSH agent and ~/.ssh/config are used.
        # identity_file: ~/.ssh/id_ed25519
        # proxy_jump: {hostname: gate.example.com, user: jump}
        hosts:
          - gpu1.example.com
          - gpu2.example.com
  gpufleet:jobs:
    hello:
      resources: {gpu: 1}
      commands:
        - echo "Hello from $DSTACK_RUN_NAME, on GPU $CUDA_VISIBLE_DEVICES"
