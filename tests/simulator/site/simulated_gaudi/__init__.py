"""A device named "hpu" on stock CPU torch, which enforces the documented rules of Intel's Gaudi bridge.

It proves logic. It says nothing about speed or about Intel's graph compiler.
"""
