# yaml-language-server: $schema=schema.json
# Instruction tuning of a small chat model on Dolly, by LoRA. data/dolly has a file for each of ten
# clients, and global_test.json. docs/reference/results.md says where they come from.
rounds: 8
clients_per_round: 3
task: {name: instruction, max_new_tokens: 96}
data:
  name: table
  root: data/dolly
  prompt: [instruction, context]
  response: response
  skew_by: category
  window: 256
partition: {holdout: 0.005}
model:
  name: hf:HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
strategy: fedit
client: {optimizer: adamw, lr: 0.001, batch_size: 4, max_steps: 8}
evaluation: {every: 0, metrics: [rouge_l]}
runtime: {engine: local} # Each Ray worker would hold a copy of the base.
