config:
  gpufleet:backends:
    aws:
      regions:
      - us-east-1
      - us-west-2
  gpufleet:budget: 20
  gpufleet:catalog: catalog
  gpufleet:fleets:
    pool:
      nodes: 0..2
      resources:
        gpu: L4
      spot_policy: spot
    train:
      nodes: 2
      placement: cluster
      resources:
        gpu: H100:1
      tags:
        team: ml
  gpufleet:jobs:
    pair:
      commands:
      - sleep 600
      nodes: 2
      resources:
        gpu: 1
      retry: true
    single:
      commands:
      - cd /mnt
      - sleep 600
      env:
        RATE: '0.5'
        TOKEN: ${{ secrets.TOKEN }}
      resources:
        gpu: L4:1
        memory: 1GB..
      revision: 3
      volumes:
      - data:/mnt
  gpufleet:secrets:
    TOKEN:
      secure: v1:g8i3zibchFF3lUsV:vq/fLNLfs8EU5bqz8lBMpeJqwYfHnC3gSB+Rn66fW9k=
  gpufleet:volumes:
    data:
      backend: aws
      region: us-east-1
      size: 10GB
encryptionsalt: v1:rdfKi9mpMGQ=:v1:OQ6tVS9MKTQWyKCL:egrlzm1Zuqfn7xw6nh/2rtYy84fhuA==
