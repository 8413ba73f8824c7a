"""Model architectures: plain Python that says which layers to run."""
