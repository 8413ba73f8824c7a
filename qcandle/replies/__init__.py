"""What a model writes, taken apart into reasoning, content and tool calls."""
