"""The command line: parse arguments, call the library, print. The library is imported on first use."""
