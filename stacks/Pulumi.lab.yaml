# Machines that you already own, behind a jump host. Put in your names and keys, then:
#
#   pulumi stack init lab
#   pulumi preview            # logs in to read the hardware, and changes nothing
#   pulumi up
config:
  gpufleet:fleets:
    lab:
      blocks: flexible              # each job takes just the GPUs, CPUs and memory that it asks for
      ssh_config:
        user: ubuntu
        identity_file: ~/.ssh/lab
        proxy_jump: {hostname: gate.example.com, user: jump, identity_file: ~/.ssh/gate}
        hosts:                      # as the jump host knows them
          - gpu1.lab
          - {hostname: gpu2.lab, port: 2222, blocks: 2}   # two equal halves instead
  gpufleet:jobs:
    # With an image, a job runs in a container that has only its own GPUs.
    finetune:
      image: pytorch/pytorch
      resources: {gpu: "24GB..:2"}  # any two GPUs of at least 24 GB
      priority: 10                  # placed first when GPUs are short
      volumes: ["/data:/data:ro"]   # a folder of the host
      commands:
        - python -c "import torch; print(torch.cuda.device_count(), 'GPUs')"
    # Without one, it is a process on the host.
    probe:
      resources: {gpu: 1}
      commands:
        - nvidia-smi --id="$CUDA_VISIBLE_DEVICES"
