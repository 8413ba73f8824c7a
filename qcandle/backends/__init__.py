"""The devices that a graph runs on. Each is a package of its own, and none imports another.

`interface` has all that the rest of qcandle knows of them.
"""
