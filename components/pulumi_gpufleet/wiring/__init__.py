"""Registers the components' children. Their names and parents are in Pulumi state, so they never change.

Each step awaits the one before, and hands on plain values; `depends_on` alone gives the order of deletes.
"""
