# Fine-tuning a pretrained network on three sites: see docs/how-to/sites.md.
rounds: 4
clients_per_round: 3
data: {name: folder, root: sites, size: 64}
partition: {kind: natural, clients: 3}
model: timm:resnet18.a1_in1k
client: {optimizer: adamw, lr: 0.001, batch_size: 32}
evaluation: {every: 2, metrics: [macro_f1, auroc]}
