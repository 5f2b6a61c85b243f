"""Reading a checkpoint: which files it consists of, their headers, and its JSON files."""
