# Reddi et al. 2021: FedAdagrad 47.9, FedAdam 52.5, FedYogi 52.4, FedAvgM 52.4, FedAvg 44.7.
# docs/reference/results.md says where this differs from their runs.
base:
  rounds: 4000
  clients_per_round: 10
  data: cifar100
  partition: {kind: dirichlet, clients: 500, alpha: 0.1, holdout: 0}
  model: {name: resnet18, norm: group}
  client: {lr: 0.0316, epochs: 1, batch_size: 20, weight_decay: 2e-4} # Keras's l2(1e-4)
  evaluation: {every: 20} # The last five then span the last 100 rounds.
seeds: [0, 1, 2] # our choice
variants:
  FedAvg: {strategy: {name: fedavg, lr: 3.16}, client.lr: 0.1}
  FedAvgM: {strategy: {name: fedavgm, lr: 1, momentum: 0.9}}
  FedAdagrad: {strategy: {name: fedadagrad, lr: 0.1, eps: 0.01, keras: true}, client.lr: 0.1}
  FedAdam: {strategy: {name: fedadam, lr: 1, beta2: 0.999, eps: 0.1, keras: true}}
  FedYogi: {strategy: {name: fedyogi, lr: 1, beta2: 0.999, eps: 0.1, keras: true}}
report: {at: last5}
