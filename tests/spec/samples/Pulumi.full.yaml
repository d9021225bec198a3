x-small: &small {cpu: 1.., memory: 1GB..}
config:
  aws:region: us-west-2
  gpufleet:backends:
    aws: {regions: [us-west-2], network: [subnet-1], image: ami-1, tags: {team: vision}}
    gcp: {project: atlas, regions: [europe-west4], proxy_jump: "hop@gate:2200", public_ips: no}
    azure:
  gpufleet:budget: 120.50
  gpufleet:timeouts: {boot: 15m}
  gpufleet:include: [pool.dstack.yml]
  gpufleet:secrets:
    TOKEN: plain-for-the-test
  gpufleet:fleets:
    big:
      nodes: 2
      placement: cluster
      reservation: cr-1
      resources: {gpu: "H100:8"}
      blocks: auto
      idle_duration: off
    rack:
      blocks: 4
      env: [SITE=basement]
      ssh_config:
        user: ops
        identity_file: keys/rack
        proxy_jump: {hostname: door.example.com, user: hop, identity_file: keys/door}
        hosts: [r1, {hostname: r2, port: "2222", blocks: 2}]
    desk: {local: true}
  gpufleet:volumes:
    corpus: {backend: aws, region: us-west-2, size: 100, type: gp3}
  gpufleet:jobs:
    embed:
      image: pytorch/pytorch
      commands:
        - python embed.py  # a comment
      env:
        TOKEN: ${{ secrets.TOKEN }}
        RATE: 0.5
        CACHE: off
        SLOT: 8:40
      resources: {<<: *small, gpu: "L4:2", memory: 24GB..}
      volumes: ["corpus:/corpus", "/mnt:/mnt:ro"]
      ports: [8080, 80:8000]
      retry: true
      fleets: [pool]
