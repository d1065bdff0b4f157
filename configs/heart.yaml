# yaml-language-server: $schema=schema.json
# Heart disease at four hospitals. docs/reference/results.md says what the file holds.
rounds: 30
clients_per_round: 4
data: {name: table, root: data/heart.csv, target: disease, owner: hospital, test: 0.2}
partition: {clients: 4}
model: linear
client: {lr: 0.05, batch_size: 20}
evaluation: {every: 5}
