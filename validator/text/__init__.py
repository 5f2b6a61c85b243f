"""One value for a tokenizer and its chat templates, whatever stored them, and one comparison of two such values."""
