# A sweep over the methods in which a part stays with the client, and the two bounds.
base:
  rounds: 10
  clients_per_round: 5
  data: cifar10
  partition: {clients: 10, alpha: 0.3, keep: 0.06, holdout: 0.1, test: 0.25}
  model: {name: resnet20, norm: batch}
  client: {lr: 0.05, batch_size: 20}
  evaluation: {every: 0}
seeds: [0, 1]
variants:
  FedAvg: {}
  FedBN: {strategy: fedbn}
  FedPer: {strategy: fedper}
  Ditto: {strategy: ditto}
  FedDyn: {strategy: feddyn}
  MOON: {strategy: moon}
  Local only: {strategy: local_only}
  Centralised: {strategy: centralised}
