"""The tools behind the command line, and what only they need. No optimizer imports any of them.

plan/  doctor/  verify/  watch/  convert/  bench/     one package for each tool
runconfig/                                            reads a user's launch and config files
hf/  profiling/                                       builds a model; counts allocations
"""
