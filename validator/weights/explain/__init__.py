"""The excuses. Each module states its rules, and covers only the tensors that meet them."""
