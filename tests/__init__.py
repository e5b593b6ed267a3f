"""A regular package, so that another project's installed `tests` does not hide it."""
