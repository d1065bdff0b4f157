# Li et al. 2023, on CIFAR-10; docs/reference/results.md has their figures.
# For CIFAR-100: --set data=cifar100 --set client.lr=0.01
base:
  rounds: 200
  clients_per_round: 20
  data: {name: cifar10, augment: false, mean: 0.5, std: 0.5}
  partition: {kind: dirichlet_per_class, clients: 20, holdout: 0.3}
  model: {name: resnet20, norm: batch}
  client: {epochs: 3, batch_size: 128, lr: 0.04, momentum: 0.9, weight_decay: 5e-4}
  client.lr_schedule: exponential # 0.99 a round, as in the paper. Its code has no decay.
  evaluation: {every: 1, personalise: true}
seeds: [0, 1, 2] # our choice
grid:
  partition.alpha: [0.05, 0.1]
variants:
  FedAvg: {}
  FedETF: {strategy: fedetf}
report: {at: last5}
