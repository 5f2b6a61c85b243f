"""What holds for a chat template wherever it is stored. Every check asks, so this imports nothing."""

DEFAULT_TEMPLATE = "default"


def as_rendered(template: str) -> str:
    """Jinja reads any line end as a newline, and drops one at the very end."""
    return template.replace("\r\n", "\n").removesuffix("\n")
