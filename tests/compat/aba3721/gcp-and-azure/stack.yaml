config:
  gpufleet:backends:
    azure:
      network:
        eastus:
          subnets:
          - /subscriptions/11111111-2222-3333-4444-555555555555/resourceGroups/Research/providers/Microsoft.Network/virtualNetworks/eastus/subnets/nodes
        eastus2:
          subnets:
          - /subscriptions/11111111-2222-3333-4444-555555555555/resourceGroups/Research/providers/Microsoft.Network/virtualNetworks/eastus2/subnets/nodes
      regions:
      - eastus
      - eastus2
      subscription_id: 11111111-2222-3333-4444-555555555555
    gcp:
      project: rig-project
      regions:
      - us-central1
      - europe-west4
  gpufleet:catalog: catalog
  gpufleet:fleets:
    azure:
      backends:
      - azure
      blocks: 2
      nodes: 3
      placement: cluster
      resources:
        gpu: H100:8
      tags:
        team: ml
    azure-reserved:
      backends:
      - azure
      nodes: 1
      reservation: /subscriptions/11111111-2222-3333-4444-555555555555/resourceGroups/Research/providers/Microsoft.Compute/capacityReservationGroups/Held-1
      resources:
        gpu: T4
      shim: false
    gcp:
      backends:
      - gcp
      blocks: 2
      nodes: 3
      placement: cluster
      resources:
        gpu: H100:8
      tags:
        team: ml
    gcp-reserved:
      backends:
      - gcp
      nodes: 1
      reservation: reserved-1
      resources:
        gpu: L4
      shim: false
  gpufleet:jobs:
    azure-done:
      commands:
      - 'true'
      fleets:
      - azure
      resources:
        cpu: 1..
        gpu: 4
        memory: 64MB..
    azure-keeper:
      commands:
      - sleep 600
      fleets:
      - azure
      resources:
        cpu: 1..
        gpu: 4
        memory: 64MB..
      volumes:
      - azure-data:/mnt
    azure-pair:
      commands:
      - sleep 600
      fleets:
      - azure
      nodes: 2
      resources:
        gpu: 8
    gcp-done:
      commands:
      - 'true'
      fleets:
      - gcp
      resources:
        cpu: 1..
        gpu: 4
        memory: 64MB..
    gcp-keeper:
      commands:
      - sleep 600
      fleets:
      - gcp
      resources:
        cpu: 1..
        gpu: 4
        memory: 64MB..
      volumes:
      - gcp-data:/mnt
    gcp-pair:
      commands:
      - sleep 600
      fleets:
      - gcp
      nodes: 2
      resources:
        gpu: 8
  gpufleet:volumes:
    azure-data:
      backend: azure
      region: eastus
      size: 20GB
    gcp-data:
      backend: gcp
      region: us-central1
      size: 20GB
encryptionsalt: v1:iiPI94NAP1o=:v1:MvbsxpukcGL08huk:5yfYiJYgJOph9gBT1GNXlFmosuS+pA==
