"""What is known of each family of models, whatever format stores it."""
