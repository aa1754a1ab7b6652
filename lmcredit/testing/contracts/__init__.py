"""One contract for each kind of function.

A fault is one entry, in the probe whose cases bring it out: its name, its message, and the settings
under which the contract's model reproduces it. These tables are laid out by hand.
"""
