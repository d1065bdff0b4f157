# yaml-language-server: $schema=schema.json
# Nuclei in microscope images, with a mask for each. docs/reference/results.md says what the files hold.
rounds: 20
clients_per_round: 3
data: {name: table, root: data/nuclei/nuclei.csv, target: mask, test: 0.2, augment: crop_flip}
partition: {kind: iid, clients: 3}
model: unet
client: {optimizer: adam, lr: 0.003, batch_size: 8}
evaluation: {every: 5}
