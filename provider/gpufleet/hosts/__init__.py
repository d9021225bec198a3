"""Reaching hosts: transports, keys, uploads, and the shim's installer and client."""
