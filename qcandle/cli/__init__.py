"""The command line: thin shells over the library. Each command imports the library only when it runs."""
