# Clients of five widths, as in HeteroFL, against all clients at the narrowest and at the widest.
base:
  rounds: 400
  clients_per_round: 10
  data: cifar10
  partition: {clients: 100, kind: iid, holdout: 0.02}
  model: {name: resnet18, norm: batch}
  client: {lr: 0.1, epochs: 5, batch_size: 10, momentum: 0.9, weight_decay: 5e-4, clip_norm: 1, lr_schedule: cosine}
  evaluation: {every: 50}
seeds: [0, 1, 2]
variants:
  all narrow: {strategy: heterofl, model.widths: [0.0625]}
  heterofl: {strategy: heterofl, model.widths: [1, 0.5, 0.25, 0.125, 0.0625]}
  fedrolex: {strategy: fedrolex, model.widths: [1, 0.5, 0.25, 0.125, 0.0625]}
  all wide: {strategy: heterofl, model.widths: [1]}
report: {score: test_accuracy}
