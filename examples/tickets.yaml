# Teaches a small model to send support tickets to a team, in a minute or two on a CPU. The rows are model-written.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
lora: {rank: 8}
data:
  path: [tickets.jsonl, emails.csv]  # a mixture; paths start from this file's folder
  eval_rows: 4                       # held out from each
  system_prompt: Name the team for this ticket.
train: {epochs: 2, keep_best: true, batch_size: 4, micro_batch_size: 4, lr: 5e-4}
