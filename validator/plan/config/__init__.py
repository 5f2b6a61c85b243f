"""Reading settings from files. They come from pull requests, so they are as untrusted as the models."""
