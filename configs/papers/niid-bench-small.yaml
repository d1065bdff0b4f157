# niid-bench.yaml with a fifth of the data, two local epochs and 20 rounds.
base:
  rounds: 20
  clients_per_round: 10
  data: cifar10
  partition: {kind: dirichlet_per_class, clients: 10, alpha: 0.5, holdout: 0, keep: 0.2}
  model: lenet
  client: {epochs: 2, batch_size: 64, lr: 0.01, momentum: 0.9}
  evaluation: {every: 2}
seeds: [0, 1]
variants:
  FedAvg: {}
  FedProx: {strategy: {name: fedprox, mu: 0.001, sampler: uniform, weighting: samples}}
  SCAFFOLD: {strategy: scaffold}
  FedNova: {strategy: fednova}
