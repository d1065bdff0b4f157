# topologies.yaml with a small network, a quarter of the data over 20 clients and 40 rounds.
base:
  rounds: 40
  clients_per_round: 20
  data: {name: cifar10, augment: false}
  partition: {clients: 20, alpha: 0.3, keep: 0.25}
  model: lenet_norm
  client: {lr: 0.05, batch_size: 20, clip_norm: 5}
  evaluation: {every: 4}
seeds: [0, 1, 2]
variants:
  fedavg: {strategy: fedavg}
  ring: {strategy: dfedavg, topology: ring}
  random graph: {strategy: dfedavg, topology: {name: random, degree: 4}}
  tree: {strategy: {name: hierfavg, edge_rounds: 2}, topology: {name: tree, groups: 5}}
report: {x: bytes, score: test_accuracy}
