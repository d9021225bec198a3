"""The records that the layers hand to each other.

They are stored as JSON in Pulumi state, with defaults left out. So a field is never renamed, a default
never changes, and a new field has a default. Times are Unix seconds, durations are seconds, and
prices are dollars an hour.
"""
