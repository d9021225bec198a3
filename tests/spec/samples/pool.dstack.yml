type: fleet
name: pool
nodes: 0..4
backends: [aws]
idle_duration: 30m
max_price: 2.50
resources:
  gpu: L4:1..4
  disk: 200GB
