# Two 8xH100 nodes in an AWS reservation, training with torchrun. Put in your reservation's id and region, then:
#
#   gpufleet plan stacks/Pulumi.cluster.yaml    # the price, with no credentials
#   pulumi stack init cluster
#   pulumi up
#
# The nodes are kept, and billed, until `pulumi destroy`.
config:
  gpufleet:backends:
    aws: {regions: [us-east-1]}
  gpufleet:fleets:
    h100:
      nodes: 2
      placement: cluster                  # one zone and the fast network; both nodes or neither
      reservation: cr-0123456789abcdef0   # if it is full, `up` fails and buys nothing else
      resources: {gpu: "H100:8"}
  gpufleet:volumes:
    # A disk is attached to one node at a time, so each rank has its own, made in the cluster's zone.
    checkpoints-0: &disk
      backend: aws
      region: us-east-1
      size: 1TB
      retain: true                        # it outlives `pulumi destroy`
    checkpoints-1: *disk
  gpufleet:jobs:
    train:
      nodes: 2
      image: pytorch/pytorch              # for EFA's speed, use an image with AWS's NCCL plugin
      resources: {gpu: "H100:8", shm_size: 64GB}
      files: ["train.py:/opt/train.py"]   # copied from this folder
      volumes: ["checkpoints-${{ dstack.node_rank }}:/checkpoints"]
      commands:                           # every node runs them, with its own NODE_RANK
        - >-
          torchrun --nnodes="$DSTACK_NODES_NUM" --nproc-per-node="$DSTACK_GPUS_PER_NODE"
          --node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT"
          /opt/train.py
