"""What a Hugging Face model's config and tokenizer files mean, however transformers spelt them when it saved them."""
