"""Keeping an answer to a JSON Schema, a grammar, a pattern or the form of a call, through llguidance."""
