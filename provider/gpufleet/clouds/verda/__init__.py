"""Verda, formerly DataCrunch, over its REST API."""
