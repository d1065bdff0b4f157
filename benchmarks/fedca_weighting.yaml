# A short run in the FedCM paper's setting, to compare weightings under the filter.
rounds: 30
clients_per_round: 8
data: {name: folder, root: data/cifar10-jpeg}
partition: {clients: 20, alpha: 0.1, keep: 0.2, server_per_class: 50}
model: {name: lenet, norm: batch}
client: {lr: 0.02, momentum: 0.5, batch_size: 32}
strategy: fedca
evaluation: {every: 0}
