config:
  gpufleet:backends:
    aws:
      regions:
      - us-east-1
      - us-west-2
  gpufleet:catalog: catalog
  gpufleet:fleets:
    lab:
      blocks: 2
      env:
        SITE: lab
      ssh_config:
        hosts:
        - 127.60.0.2
        - blocks: 1
          host_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGKlkLIgVQ6AxOleDS8qD8NCjhzABL0kaaBgfooRlovd
          hostname: 127.60.0.3
        port: 2222
        proxy_jump:
          hostname: 127.60.0.1
          port: 2222
          ssh_key: ${{ secrets.GATE_KEY }}
          user: jump
        ssh_key: ${{ secrets.LAB_KEY }}
        user: lab
    reserved:
      nodes: 2
      reservation: cr-00000000000000001
      resources:
        gpu: L4:1
  gpufleet:jobs:
    lab-done:
      commands:
      - 'true'
      fleets:
      - lab
      resources:
        cpu: 1..
        gpu: H100:1
        memory: 64MB..
    lab-failed:
      commands:
      - exit 3
      fleets:
      - lab
      resources:
        cpu: 1..
        gpu: H100:1
        memory: 64MB..
    lab-running:
      commands:
      - sleep 600
      fleets:
      - lab
      resources:
        cpu: 1..
        gpu: H100:1
        memory: 64MB..
    reserved-running:
      commands:
      - sleep 600
      resources:
        cpu: 1..
        gpu: L4:1
        memory: 64MB..
  gpufleet:secrets:
    GATE_KEY:
      secure: v1:bBAUyKmXn0h64e2W:4nMTQfms6XRq+vDZWMnkzfHLdV+PWX4iH4i5rN2QP1ZGS7asY28mZIRfGPjKBShjNn2X5U8ZwjNu+xFP53pfe9i2HZYm1vOg0cPgcq5WEDTOF85+kTyXMjKrCbk9hPU8u0Np5Fyz/0n5dhrHifmP4r68ZU/D3ahlClLxTxpFgCiv9RVl69kQ9ilZsYMy0UiTzaCVgv/dxutFPmZDYx8FmB033kTlVMSSiQ52yGQ7ckoKAdgCedAbz+y7gkD7mx8NK2ohjYg6nxXtabnoWBbz7YWhqyG03WTwnJcMQL+wE5qN/vygr6xLhzvhBTZ9/qDo43c3PRsnnEwhDCP16785RdmL3/tljDtN8mFBg01b/CUMfDGZnWCF6bolYBWcTRVGb942zAzk8q7TtqFGyyIuyzWRHMzMZgrdOnf1qwNHQRpGTeBDxYZDGie8lMLaIRDWIfG97OhPlAbO7dqvsarWlMCOcQ+sHUuIFBrmQYrSJeDyV8BwuGlx3VZYiQS97C8U4v6lcJOTmG1l3BrkSQIBLwTC
    LAB_KEY:
      secure: v1:6sr7GTy/9qiDpSqx:bFtf5wRsexA68pZYMxikg2lYaqoMhvpEW+SG8x+gYarBeSt2Wb1yxm8za5cnyzdDmYPtgnnynWiBF7pJPynvyGTYJs3Xi2tWFuCNkTR/i1gCwsup3izNiYr/k26GPvzC6kZ64qc9XsUrzk7gpduGeGpaDz3QqYOWHJ7bPu1dmH1e7EvtulHRZQgjlode2PitAZNhWhVNm4FNJt/IpFXOIBUCeJ6Nx2MePdHeCbuzMSLEMN5+gszYiQoC94lj42nPWSMmwZv+ZdZsV7bfCAdJDN6WnyaJC8CSPb1ZpVV25TFFTsPWJWz9X0rUYaqoqSS7NtLua3vP8gRzGRcyHRlKWYsQURNziRClLBfhXqDjWlJTjCBoeaxGCo0HHo3XvvwgnZ6OwGw/tuQipkMeYFRmR/stKQ6wS7zYdoyxU7F9loCMeD4J5KzUOkAUhCPcHbzuYl64NbaHK7zmH5BJF97fo0kwmZkd8ERduDnDY6Jn2RsS389WQW7X977+hC07VNy6rYJCLf6KUOuE+GWnH3KaGwby
encryptionsalt: v1:JeJvNA+Wg3s=:v1:wDoHRwCiwDQ7ehBC:k/hIFW2Y1+Nlno0YqzWT4XI7n9vTMQ==
