"""One module for each API: the body of its request, and the shape of its response."""
