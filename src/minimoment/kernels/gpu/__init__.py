"""The `triton` back end: a few launches step every tensor of a table."""
