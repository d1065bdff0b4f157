# widths.yaml with a small network, three widths, half of the data over 30 clients and 60 rounds.
base:
  rounds: 60
  clients_per_round: 10
  data: {name: cifar10, augment: false}
  partition: {clients: 30, kind: iid, keep: 0.5, holdout: 0.02}
  model: lenet_norm
  client: {lr: 0.05, batch_size: 20, clip_norm: 5}
  evaluation: {every: 20}
seeds: [0, 1, 2]
variants:
  all narrow: {strategy: heterofl, model.widths: [0.25]}
  heterofl: {strategy: heterofl, model.widths: [1, 0.5, 0.25]}
  fedrolex: {strategy: fedrolex, model.widths: [1, 0.5, 0.25]}
  all wide: {strategy: heterofl, model.widths: [1]}
report: {score: test_accuracy}
