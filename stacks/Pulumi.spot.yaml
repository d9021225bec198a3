# A pool that buys the cheapest spot machines that its jobs need, in any of three clouds.
# Put in your accounts and drop the clouds that you lack, then:
#
#   gpufleet plan stacks/Pulumi.spot.yaml    # what it would buy, with no credentials
#   pulumi stack init spot
#   pulumi up
#
# Only an `up` replaces a preempted node or releases an idle one, so run it on a schedule: see docs/ci.md.
config:
  gpufleet:backends:
    aws: {regions: [us-east-1, us-west-2]}
    gcp: {project: my-project, regions: [us-central1]}
    azure: {subscription_id: 00000000-0000-0000-0000-000000000000, regions: [eastus]}
  gpufleet:budget: 10             # dollars an hour; jobs that don't fit in it wait
  gpufleet:fleets:
    pool:
      nodes: 0..8                 # a range: the jobs decide how many, and of which types
      spot_policy: spot
      blocks: auto                # jobs may share a machine, where that is cheaper
      idle_duration: 15m
  gpufleet:jobs:
    finetune:
      image: pytorch/pytorch
      resources: {gpu: "nvidia:40GB..:1", memory: 32GB..}
      priority: 10                # gets the money first
      commands: [nvidia-smi]      # your own work goes here
    embed:
      matrix: {SHARD: [a, b]}     # it runs once for each value
      image: pytorch/pytorch
      resources: {gpu: "L4,A10G:1"}
      commands: ['echo "shard $SHARD"', nvidia-smi]
