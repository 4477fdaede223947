"""The `paddle-moe bench` command."""
