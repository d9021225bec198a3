type: fleet
name: elsewhere
nodes: 1
backends: [vultr]
