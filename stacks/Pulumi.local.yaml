# Two jobs share this machine, each on a block of its own. `make demo` runs it.
config:
  gpufleet:fleets:
    here:
      local: true
      blocks: auto
  gpufleet:jobs:
    count:
      resources: {cpu: 1.., memory: 256MB..}
      commands:
        - echo "$DSTACK_RUN_NAME has $(nproc) CPU(s)"
        - for n in 1 2 3; do echo "step $n"; sleep 1; done
    primes:
      resources: {cpu: 1.., memory: 256MB..}
      env: {LIMIT: "30"}
      commands:
        - echo "$DSTACK_RUN_NAME has $(nproc) CPU(s)"
        - seq 2 "$LIMIT" | factor | awk 'NF == 2 { printf "%s ", $2 } END { print "" }'
