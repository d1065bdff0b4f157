# fedetf.yaml with lenet, a fifth of the data, one local epoch in smaller batches, and 30 rounds.
base:
  rounds: 30
  clients_per_round: 20
  data: {name: cifar10, augment: false}
  partition: {kind: dirichlet_per_class, clients: 20, alpha: 0.1, holdout: 0.3, keep: 0.2}
  model: lenet
  client: {batch_size: 64, lr: 0.02, momentum: 0.9, weight_decay: 5e-4}
  evaluation: {every: 2, personalise: true}
seeds: [0, 1]
variants:
  FedAvg: {}
  FedETF: {strategy: fedetf}
report: {at: last5}
