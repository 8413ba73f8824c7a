"""OpenAI's HTTP API over one model."""
