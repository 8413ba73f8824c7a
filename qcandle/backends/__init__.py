"""The devices that a graph runs on."""
