"""The integer program that improves on best fit, and proves a placement optimal."""
