# Li et al. 2022: SCAFFOLD 69.8, FedAvg 68.2, FedProx 67.9, FedNova 66.8.
base:
  rounds: 50
  clients_per_round: 10
  data: {name: cifar10, mean: 0, std: 1, augment: {name: crop_flip, reflect: true}}
  partition: {kind: dirichlet_per_class, clients: 10, alpha: 0.5, cap_sizes: true, holdout: 0}
  model: lenet
  client: {epochs: 10, batch_size: 64, lr: 0.01, momentum: 0.9, weight_decay: 1e-5}
  evaluation: {every: 1}
seeds: [0, 1, 2] # our choice
variants:
  FedAvg: {}
  FedProx: {strategy: {name: fedprox, mu: 0.001, sampler: uniform, weighting: samples}}
  # The clip is our choice: see docs/reference/results.md.
  SCAFFOLD: {strategy: {name: scaffold, weighting: samples}, client.clip_norm: 10}
  FedNova: {strategy: fednova}
