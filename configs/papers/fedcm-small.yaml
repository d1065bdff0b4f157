# fedcm.yaml with lenet, a fifth of the data, one local epoch, 40 rounds and the loss filter.
base:
  rounds: 40
  clients_per_round: 8
  data: cifar10
  partition: {clients: 20, alpha: 0.1, keep: 0.2, server_per_class: 50}
  model: lenet
  client: {lr: 0.02, momentum: 0.5, weight_decay: 5e-4, batch_size: 32}
  evaluation: {every: 4}
seeds: [0, 1]
grid:
  partition.kind: [dirichlet_per_class, dirichlet]
variants:
  FedAvg: {strategy: {name: fedavg, weighting: stale}}
  FedProx: {strategy: fedprox}
  FedPdp: {strategy: fedpdp}
  FedProx + CA: {strategy: {name: fedprox, filter: loss}}
  FedCA: {strategy: fedca}
  FedCM-UCB: {strategy: {name: fedcm, sampler: ucb}}
  FedCM-TS: {strategy: fedcm}
report: {baseline: FedAvg, target: baseline}
