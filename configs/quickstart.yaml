# yaml-language-server: $schema=schema.json
# Handwritten digits over 20 unlike clients. It needs no download, and takes seconds.
rounds: 50
clients_per_round: 10
data:
  name: digits
partition:
  kind: dirichlet
  clients: 20
  alpha: 0.5
model:
  name: lenet
client:
  lr: 0.05
  epochs: 2
  batch_size: 20
  clip_norm: 5 # Without it, SCAFFOLD overshoots on some clients at this rate.
evaluation:
  every: 5
