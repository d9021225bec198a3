"""The host agent: standard library only, Python 3.8+, relative imports only.

hosts/bundle.py packs these modules into the one file that hosts get. docs/jobs.md describes its folder.
"""
