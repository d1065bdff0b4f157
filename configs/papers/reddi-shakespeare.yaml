# Reddi et al. 2021: FedAdagrad 57.5, FedAdam 57.0, FedYogi 57.2, FedAvgM 57.3, FedAvg 56.9.
# The root is what LEAF's preprocess.sh leaves. docs/reference/results.md says where this differs.
base:
  rounds: 1200
  clients_per_round: 10
  data: {name: leaf, root: data/leaf/shakespeare}
  partition: {holdout: 0}
  model: lstm
  client: {lr: 1, epochs: 1, batch_size: 4}
  evaluation: {every: 20} # The last five then span the last 100 rounds.
seeds: [0, 1, 2] # our choice
variants:
  FedAvg: {}
  FedAvgM: {strategy: {name: fedavgm, lr: 0.316, momentum: 0.9}}
  FedAdagrad: {strategy: {name: fedadagrad, lr: 0.316, eps: 0.1, keras: true}}
  FedAdam: {strategy: {name: fedadam, lr: 0.01, beta2: 0.999, eps: 0.001, keras: true}}
  FedYogi: {strategy: {name: fedyogi, lr: 0.01, beta2: 0.999, eps: 0.001, keras: true}}
report: {at: last5}
