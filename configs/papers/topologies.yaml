# Accuracy against the bytes on all links, for one server, two graphs and a tree. Everyone trains.
base:
  rounds: 200
  clients_per_round: 100
  data: cifar10
  partition: {clients: 100, alpha: 0.3}
  model: resnet20
  client: {lr: 0.1, batch_size: 50, weight_decay: 1e-4, clip_norm: 5, lr_schedule: cosine}
  evaluation: {every: 10}
seeds: [0, 1, 2]
variants:
  fedavg: {strategy: fedavg}
  ring: {strategy: dfedavg, topology: ring}
  random graph: {strategy: dfedavg, topology: {name: random, degree: 4}}
  tree: {strategy: {name: hierfavg, edge_rounds: 2}, topology: {name: tree, groups: 5}}
report: {x: bytes, score: test_accuracy}
