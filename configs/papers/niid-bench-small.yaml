# niid-bench.yaml with a fifth of the data, two local epochs and 20 rounds.
base:
  rounds: 20
  clients_per_round: 10
  data: {name: cifar10, mean: 0, std: 1, augment: {name: crop_flip, reflect: true}}
  partition: {kind: dirichlet_per_class, clients: 10, alpha: 0.5, cap_sizes: true, holdout: 0, keep: 0.2}
  model: lenet
  client: {epochs: 2, batch_size: 64, lr: 0.01, momentum: 0.9, weight_decay: 1e-5}
  evaluation: {every: 2}
seeds: [0, 1, 2]
variants:
  FedAvg: {}
  FedProx: {strategy: {name: fedprox, mu: 0.001, sampler: uniform, weighting: samples}}
  # The clip is our choice: see docs/reference/results.md.
  SCAFFOLD: {strategy: {name: scaffold, weighting: samples}, client.clip_norm: 10}
  SCAFFOLD unclipped: {strategy: {name: scaffold, weighting: samples}}
  FedNova: {strategy: fednova}
