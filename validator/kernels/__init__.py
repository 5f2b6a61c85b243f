"""Compiled passes over weights. They clear what is sound and add up sums; numpy defines both, and judges the rest.

The C code checks nothing, so each function here checks every length before it calls.
"""
