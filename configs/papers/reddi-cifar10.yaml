# Reddi et al. 2021: FedAdagrad 72.1, FedAdam 77.4, FedYogi 78.0, FedAvgM 77.4, FedAvg 72.8.
# docs/reference/results.md says where this differs from their runs.
base:
  rounds: 4000
  clients_per_round: 10
  data: cifar10
  partition: {kind: dirichlet, clients: 500, alpha: 0.1, holdout: 0}
  model: {name: resnet18, norm: group}
  client: {lr: 0.0316, epochs: 1, batch_size: 20, weight_decay: 2e-4} # Keras's l2(1e-4)
  evaluation: {every: 20} # The last five then span the last 100 rounds.
seeds: [0, 1, 2] # our choice
variants:
  FedAvg: {client.lr: 0.316}
  FedAvgM: {strategy: {name: fedavgm, lr: 0.316, momentum: 0.9}}
  FedAdagrad: {strategy: {name: fedadagrad, lr: 0.1, eps: 0.01, keras: true}}
  FedAdam: {strategy: {name: fedadam, lr: 0.01, beta2: 0.999, eps: 0.001, keras: true}}
  # FedAdam's values are our choice.
  FedYogi: {strategy: {name: fedyogi, lr: 0.01, beta2: 0.999, eps: 0.001, keras: true}}
report: {at: last5}
