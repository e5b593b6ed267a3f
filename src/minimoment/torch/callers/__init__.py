"""Libraries that call an optimizer and leave no way to be served but to recognise them.

Each has one file, which gives the reason. None of them changes what a step computes.
"""
