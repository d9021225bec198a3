"""Runpod's Secure Cloud, over its REST API v2. A machine is a pod, which is one container."""
