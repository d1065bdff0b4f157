# The table of Kim, Bae, Lee and Yun 2020: rounds to reach FedAvg's final accuracy.
base:
  rounds: 100
  clients_per_round: 8
  data: cifar10
  partition:
    clients: 20
    alpha: 0.1 # our choice: the paper says only that it is under 1
    server_per_class: 500
  model: {name: vgg11, norm: batch} # the norm is our choice
  client:
    epochs: 5
    lr: 0.01 # our choice, as are the next three
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 64
  evaluation: {every: 1}
seeds: [0, 1]
grid:
  partition.kind: [dirichlet_per_class, dirichlet]
# The filtered methods average by samples. The paper's pdp is the same on dirichlet, and can
# collapse on dirichlet_per_class: see docs/reference/differences.md.
variants:
  FedAvg: {strategy: {name: fedavg, weighting: stale}}
  FedProx: {strategy: fedprox}
  FedPdp: {strategy: fedpdp}
  FedProx + CA (accuracy): {strategy: {name: fedprox, filter: accuracy}}
  FedProx + CA (loss): {strategy: {name: fedprox, filter: loss}}
  FedCA (accuracy): {strategy: {name: fedca, filter: accuracy}}
  FedCA (loss): {strategy: {name: fedca, filter: loss}}
  FedCM-UCB (accuracy): {strategy: {name: fedcm, sampler: ucb, filter: accuracy}}
  FedCM-UCB (loss): {strategy: {name: fedcm, sampler: ucb, filter: loss}}
  FedCM-TS (accuracy): {strategy: {name: fedcm, filter: accuracy}}
  FedCM-TS (loss): {strategy: {name: fedcm, filter: loss}}
report: {baseline: FedAvg, target: baseline}
