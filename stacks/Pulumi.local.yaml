# A sweep of six members on this machine. One `up` queues them all, and each starts when a block is free.
# `make demo` runs it.
config:
  gpufleet:outputs: summary
  gpufleet:fleets:
    here:
      local: true
      blocks: 1   # any machine has one; `auto` gives one for each GPU, or for each CPU where there is none
  gpufleet:jobs:
    pi:
      matrix: {DARTS: [1000, 1000000], SEED: 1..3}
      resources: {cpu: 1.., memory: 256MB..}
      outputs: [pi.txt]   # what `gpufleet pull` fetches
      commands:
        - sleep 3   # long enough to see the queue
        - >-
          awk -v darts="$DARTS" -v seed="$SEED"
          'BEGIN { srand(seed); for (n = 0; n < darts; n++) hits += rand()^2 + rand()^2 < 1; print 4 * hits / darts }'
          > pi.txt
